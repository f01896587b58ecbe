"""Tensor-parallel layers, and the methods that overlap their GEMMs with collectives."""
