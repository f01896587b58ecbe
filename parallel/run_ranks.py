"""Runs several ranks in this process, as threads."""

import contextvars
import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..configs.checks import require_callable, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..kernels.workspace_layout import MAX_RANKS
from .communicator import Communicator, dispatcher_of
from .errors import CommAbortedError, aborted_by
from .transport.exiting import EXIT_GRACE_S, before_exit, join_all
from .transport.rendezvous import ThreadGroup, ThreadRendezvous
from .transport.streams import on_stream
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
    group, has_grad = ThreadGroup(world_size), torch.is_grad_enabled()
    streams = [torch.cuda.Stream(device) for _ in range(world_size)] if device.type == "cuda" else []
    comms: list[Communicator] = []
    results: list[Any] = [None] * world_size
    errors: list[BaseException] = []

    def run_rank(rank: int) -> None:
        rendezvous: Any = ThreadRendezvous(group, rank)
        try:
            with (
                on_stream(streams[rank] if streams else None),
                torch.set_grad_enabled(has_grad),
                # Autograd has one thread per GPU, in which the ranks' backward passes would wait for each other.
                torch.autograd.set_multithreading_enabled(False),
                Communicator(rendezvous, device, config, workspace_bytes) as comm,
            ):
                comms.append(comm)
                if not group.stopped:
                    results[rank] = fn(comm)
        except BaseException as error:
            error.add_note(f"raised on rank {rank} of {world_size}")
            errors.append(error)
        finally:
            group.leave(rank)

    for stream in streams:
        # The ranks may read tensors that the caller's stream is still computing.
        stream.wait_stream(torch.cuda.current_stream(device))
    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(run_rank, rank), name=f"rank-{rank}", daemon=True)
        for rank in range(world_size)
    ]
    try:
        for thread in threads:
            thread.start()
        with group.changed:
            # Waking up regularly lets an interrupt through even if it came without a signal.
            while not group.changed.wait_for(lambda: len(group.left) == world_size or errors, 0.1):
                pass
    finally:
        if len(group.left) < world_size:
            _stop(group, comms)
        _stragglers[:] = filter(threading.Thread.is_alive, [*_stragglers, *threads])
        join_all(threads, _STOP_WITHIN_S)
    if errors:
        # An abort is only the echo of another rank's error.
        raise min(errors, key=lambda error: isinstance(error, CommAbortedError))
    return results


def _stop(group: ThreadGroup, comms: list[Communicator]) -> None:
    group.stop()
    # On a GPU, telling the peers could queue behind a kernel that has not been told yet.
    for comm in comms:
        dispatcher_of(comm).transport.flag_abort()
    for comm in comms:
        dispatcher_of(comm).transport.abort(aborted_by(comm.rank))


def _end_stragglers() -> None:
    """A thread that returns from PyTorch while the interpreter shuts down would kill the process with SIGABRT."""
    for thread in filter(threading.Thread.is_alive, _stragglers):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    join_all(_stragglers, EXIT_GRACE_S)


before_exit(_end_stragglers)
