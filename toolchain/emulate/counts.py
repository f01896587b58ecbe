"""What the emulator counts."""

from dataclasses import dataclass


@dataclass
class Counts:
    """Of one program. A wait counts as if its first poll had succeeded, so the schedule has no say."""

    system_fences: int = 0  # Fences and releases at system scope.
    barriers: int = 0
    trips: int = 0  # Global loads that had to finish one after another, if none passes a branch, barrier or store.
    instructions: int = 0  # PTX instructions. Threads that diverge count once for each path.
