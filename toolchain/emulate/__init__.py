"""Executes the PTX that a GPU would run, on CPU tensors. A block's threads are the lanes of NumPy arrays."""
