"""FP16, channels-last layers for Hopper GPUs, which graph passes put in place of native ones."""

from detectd_plugins.fused.convolution import FusedConvolution
from detectd_plugins.fused.pooling import FusedPooling

ARCHITECTURE = 90

__all__ = ["ARCHITECTURE", "FusedConvolution", "FusedPooling"]
