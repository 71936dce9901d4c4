"""What the benchmark needs of a server."""

import subprocess
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare import usage
from benchmarks.compare.dialects import Post, Stream


class Contender(ABC):
    """One server with one model."""

    protocols: tuple[str, ...]
    process: subprocess.Popen[bytes]

    def __init__(self, name: str, model: Path, options: dict[str, Any]) -> None:
        self.name, self.model, self.options = name, model, options

    @abstractmethod
    def preparation(self) -> tuple[str, ...]:
        """Python's arguments to build and cache all that a start needs, if anything."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wait_ready(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def output(self) -> str:
        """Its log."""

    @abstractmethod
    def dialect(self, protocol: str) -> Post | Stream: ...

    def processes(self) -> dict[str, list[psutil.Process]]:
        """Those whose CPU time is shown, by name."""
        return {"server": usage.family(self.process.pid)}

    def counters(self) -> Any:
        return None

    def details(self, before: Any) -> dict[str, Any]:
        """What it says of its own work since `counters` gave `before`."""
        return {}
