"""Clients of a running server."""

from detectd.client.aio import AsyncClient
from detectd.client.plain import Client
from detectd.client.result import Result

__all__ = ["AsyncClient", "Client", "Result"]
