"""Ranks, the memory that they share, and the collectives between them."""
