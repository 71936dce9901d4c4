"""Decodes baseline JPEGs on the GPU: by nvJPEG on the hardware decoder, and by our own kernels."""
