"""Triton and Mosec, each round the same pipeline, which is as quick as we could make it.

It borrows detectd's bindings to TensorRT, and none of its kernels or graph passes.
"""
