"""Whichever TensorRT is installed, behind one name, with its log joined to ours."""

import logging
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# TensorRT-RTX takes no plugins, builds without a GPU, and compiles its kernels on first use.
RTX = find_spec("tensorrt") is None
trt: Any = import_module("tensorrt_rtx" if RTX else "tensorrt")
RELEASE = f"{'TensorRT-RTX' if RTX else 'TensorRT'} {trt.__version__}"

log = logging.getLogger(__name__)


class Logger(trt.ILogger):
    """TensorRT fails by returning None or False, and tells only its logger why."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: deque[str] = deque(maxlen=3)

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(self.ERROR):
            self._errors.append(message)
        if int(severity) <= int(self.WARNING):
            log.debug("TensorRT: %s", message)

    def reason(self) -> str:
        """The latest errors, once."""
        errors = "; ".join(self._errors)
        self._errors.clear()
        return errors or "TensorRT gave no reason"


LOGGER = Logger()
