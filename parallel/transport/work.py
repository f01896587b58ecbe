"""What the two queues, `cpu_queue.py` and `cuda_queue.py`, have in common.

A queue runs a communicator's calls one after another, in the order they were issued, whichever thread or stream asks.
The communicator's lock is held around its `run` and `submit`.
"""

from collections.abc import Callable
from typing import Any, Protocol, cast

import torch

Action = Callable[[], None]


class Work(Protocol):
    """A collective that was started with `async_op=True`."""

    def wait(self) -> Any:
        """Returns the result. On a GPU it orders the current stream after the call, and does not block the host."""
        ...

    def is_completed(self) -> bool: ...


def future_of(work: Work, finish: Callable[[], Any]) -> torch.futures.Future[Any]:
    """The future of what `finish` returns once the call has ended."""
    return cast(Any, work).then(finish)
