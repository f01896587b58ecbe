"""Compiles kernels for GPUs that are not there, and inspects the PTX and SASS."""
