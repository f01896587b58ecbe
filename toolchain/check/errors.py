"""What the checker reports."""


class CheckError(RuntimeError):
    """A kernel is faulty. `kind` names the fault, and `seed` replays the schedule that showed it."""

    def __init__(self, message: str, kind: str = "", seed: int = 0) -> None:
        super().__init__(message)
        self.kind, self.seed = kind, seed

    def __str__(self) -> str:
        return f"{self.args[0]}\nReplay with seed={self.seed}."


class RaceError(CheckError):
    """An access that is unordered, out of bounds, or of memory that nobody wrote."""


class DeadlockError(CheckError):
    """Programs wait for something that can no longer happen."""
