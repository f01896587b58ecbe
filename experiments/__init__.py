"""Sweeps and benchmarks, all over one timer."""
