"""Lets a timeline or a counter see every call that a communicator is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

Action = Callable[[], None]


class IssuedCall(NamedTuple):
    comm: Any
    name: str
    tensors: tuple[torch.Tensor, ...]  # For a plain collective, its input and its output.


# Called in the thread that issues a call. It returns the action to run, which may then run in another thread.
Observer = Callable[[IssuedCall, Action], Action]
OBSERVERS: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    OBSERVERS.append(observer)
    try:
        yield
    finally:
        OBSERVERS.remove(observer)


def observed(call: IssuedCall, action: Action) -> Action:
    for observer in OBSERVERS.copy():
        action = observer(call, action)
    return action
