"""Frozen settings and file formats. Nothing here imports Triton or torch.distributed."""
