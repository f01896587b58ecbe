"""A place in a kernel that touches memory, or that the checker watches for another reason."""

from dataclasses import dataclass

from ..ir import SourceLine


@dataclass(frozen=True)
class Site:
    stack: tuple[SourceLine, ...]
    elements: int = 0
    element_bytes: int = 0
    reads: bool = False
    writes: bool = False
    acquires: bool = False
    releases: bool = False
    order: str | None = None  # None for a plain access.
    scope: str | None = None
    in_place: bool = False
    is_update: bool = False  # A load that is only stored back, element for element, or the store that does so.
    kind: str = "access"  # Or "barrier", "spin" for a loop that polls, or "loop" for any other that may never end.
