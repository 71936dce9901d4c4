"""The backend for machines without a GPU, and the reference that the GPU is held to."""

from detectd.backends.cpu.backend import CpuBackend, open_cpu
from detectd.backends.cpu.graph import CpuGraph

__all__ = ["CpuBackend", "CpuGraph", "open_cpu"]
