"""Compiles and launches Triton kernels for GPUs and the CPU. It knows Triton, and none of our algorithms."""
