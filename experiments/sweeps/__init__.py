"""The experiments that the public API runs: bandwidth, overlap, tuning and accuracy."""
