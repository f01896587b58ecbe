"""Byte counts as people write them. As in nccl-tests, the suffixes are binary."""

import re

_SUFFIXES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def parse_bytes(size: int | str) -> int:
    """Reads 4096, "16K", "1.5M" or "2GiB"."""
    if isinstance(size, int) and not isinstance(size, bool):
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG]?)(?:I?B)?", str(size).strip().upper())
    if match is None or (count := float(match[1]) * _SUFFIXES[match[2]]) % 1:
        raise ValueError(f"{size!r} is not a whole number of bytes, such as 4096, 16K or 1.5M")
    return int(count)


def cdiv(count: int, unit: int) -> int:
    """Division that rounds up. On the host, Triton's own takes several microseconds."""
    return (count + unit - 1) // unit


def format_bytes(count: float) -> str:
    suffix = [name for name, unit in _SUFFIXES.items() if unit <= max(count, 1)][-1]
    return f"{count / _SUFFIXES[suffix]:.4g} {suffix}{'i' if suffix else ''}B"
