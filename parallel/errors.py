"""How a collective fails. After any of these, the communicator refuses further calls."""

import traceback
from collections.abc import Iterable


class CommError(RuntimeError):
    """The ranks could not work together."""


class CommSetupError(CommError):
    """A rank could not allocate its workspace, or reach its peers' memory."""


class CommTimeoutError(CommError, TimeoutError):
    """A peer did not answer in time. `ranks` lists those that were waited for."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class CallMismatchError(CommError):
    """Ranks made different calls."""


class CommAbortedError(CommError):
    """A rank called `abort`, or an exception ended one of its calls after that had begun to communicate."""


def aborted_by(rank: int, cause: BaseException | None = None) -> CommAbortedError:
    """Only the rank itself knows the cause."""
    because = "" if cause is None else f" after {traceback.format_exception_only(cause)[0].strip()}"
    return CommAbortedError(f"rank {rank} aborted the communicator{because}")


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    return f"{'ranks' if len(names) > 1 else 'rank'} {', '.join(names)}"
