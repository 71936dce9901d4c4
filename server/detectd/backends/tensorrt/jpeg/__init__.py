"""Decodes baseline JPEGs on the GPU."""
