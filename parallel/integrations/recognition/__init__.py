"""Finds gradients and row-parallel outputs in a program that does not mention thinreduce, and quantizes those."""
