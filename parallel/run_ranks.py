"""Runs several ranks in this process, as threads."""

import contextvars
import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..configs.checks import require_callable, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..kernels.workspace_layout import MAX_RANKS
from .communicator import Communicator, dispatcher_of
from .errors import CommAbortedError, aborted_by
from .transport.rendezvous import ThreadGroup, ThreadRendezvous
from .transport.streams import on_stream
from .transport.threads import EXIT_GRACE_S, before_exit
from .transport.topology import resolve_device

Result = TypeVar("Result")
_STOP_WITHIN_S = 0.8
_stragglers: list[threading.Thread] = []


def run_ranks(
    fn: Callable[[Communicator], Result],
    world_size: int = 4,
    device: torch.device | str = "cpu",
    config: CommConfig | None = None,
    workspace_bytes: int | None = None,
) -> list[Result]:
    """Calls `fn(comm)` once per rank, each in a thread, and returns the results in rank order.

    With a CUDA device the ranks are streams of that one GPU. If a rank raises, or on Ctrl-C, all kernels stop and the
    first exception is raised here. A rank that is busy in its own Python is left to run in the background,
    until the program exits.
    """
    require_callable("fn", fn)
    require_positive_int("world_size", world_size)
    config, device = config_or_default(config), resolve_device(device, "cpu")
    if world_size > MAX_RANKS.value:
        raise ValueError(f"world_size must be at most {MAX_RANKS.value}, not {world_size}")
    # Beyond that, two ranks' streams share a hardware queue, and one would wait behind the other's spinning kernel.
    if device.type == "cuda" and world_size > (queues := int(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", 8))):
        raise ValueError(f"{world_size} ranks cannot share a GPU with CUDA_DEVICE_MAX_CONNECTIONS={queues}")
    return _Run(fn, world_size, device, config, workspace_bytes).results()


class _Run:
    def __init__(
        self, fn: Callable[[Communicator], Any], size: int, device: torch.device, config: CommConfig, nbytes: int | None
    ) -> None:
        self._fn, self._device, self._config, self._workspace_bytes = fn, device, config, nbytes
        self._group = ThreadGroup(size)
        self._comms: list[Communicator] = []
        self._results: list[Any] = [None] * size
        self._errors: list[BaseException] = []
        self._streams = [torch.cuda.Stream(device) for _ in range(size)] if device.type == "cuda" else []
        self._grad_enabled = torch.is_grad_enabled()

    def results(self) -> list[Any]:
        group = self._group
        for stream in self._streams:
            # The ranks may read tensors that the caller's stream is still computing.
            stream.wait_stream(torch.cuda.current_stream(self._device))
        threads = [
            threading.Thread(
                target=contextvars.copy_context().run, args=(self._rank, rank), name=f"rank-{rank}", daemon=True
            )
            for rank in range(group.size)
        ]
        try:
            for thread in threads:
                thread.start()
            with group.changed:
                # Waking up regularly lets an interrupt through even if it came without a signal.
                while not group.changed.wait_for(lambda: len(group.left) == group.size or self._errors, 0.1):
                    pass
        finally:
            if len(group.left) < group.size:
                self._stop()
            _stragglers[:] = filter(threading.Thread.is_alive, [*_stragglers, *threads])
            _join(threads, _STOP_WITHIN_S)
        if self._errors:
            # An abort is only the echo of another rank's error.
            raise min(self._errors, key=lambda error: isinstance(error, CommAbortedError))
        return self._results

    def _rank(self, rank: int) -> None:
        rendezvous: Any = ThreadRendezvous(self._group, rank)
        try:
            with (
                on_stream(self._streams[rank] if self._streams else None),
                torch.set_grad_enabled(self._grad_enabled),
                # Autograd has one thread per GPU, in which the ranks' backward passes would wait for each other.
                torch.autograd.set_multithreading_enabled(False),
                Communicator(rendezvous, self._device, self._config, self._workspace_bytes) as comm,
            ):
                self._comms.append(comm)
                if self._group.stopped:
                    return
                self._results[rank] = self._fn(comm)
        except BaseException as error:
            error.add_note(f"raised on rank {rank} of {self._group.size}")
            self._errors.append(error)
        finally:
            self._group.leave(rank)

    def _stop(self) -> None:
        self._group.stop()
        # On a GPU, telling the peers could queue behind a kernel that has not been told yet.
        for comm in self._comms:
            dispatcher_of(comm).transport.flag_abort()
        for comm in self._comms:
            dispatcher_of(comm).transport.abort(aborted_by(comm.rank))


def _join(threads: list[threading.Thread], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0.0, deadline - time.monotonic()))


def _end_stragglers() -> None:
    """A thread that returns from PyTorch while the interpreter shuts down would kill the process with SIGABRT."""
    for thread in filter(threading.Thread.is_alive, _stragglers):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    _join(_stragglers, EXIT_GRACE_S)


before_exit(_end_stragglers)
