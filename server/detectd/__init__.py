"""Object detection: `Detector` runs a model in this process, and `Client` talks to a server."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detectd.client import AsyncClient, Client
    from detectd.detection import Detection
    from detectd.detector import Detector

__all__ = ["AsyncClient", "Client", "Detection", "Detector"]

# Unless this is set before it loads, ONNX Runtime keeps a device id and reports to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use: every process of the server imports this package, and needs none of them.
_MODULES = {
    "AsyncClient": "client",
    "Client": "client",
    "Detection": "detection",
    "Detector": "detector",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
