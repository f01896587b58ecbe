"""How each GEMM of a transformer layer overlaps with its collective."""
