"""The ways in: thin adapters over `serving.service.Service`."""
