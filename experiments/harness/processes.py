"""Runs a generator on one process per rank, and streams rank 0's items back. No process outlives its caller."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from ...parallel.communicator import Communicator
from ...parallel.errors import CommAbortedError

Task = Callable[[Communicator], Iterable[Any]]
# Unlike multiprocessing's spawn, this does not import the caller's main module, which a script need not guard.
_WORKER = "from thinreduce.experiments.harness.processes import _serve; _serve()"


def is_launched_rank() -> bool:
    """Whether torchrun, or the caller, has already made this process one rank of several."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def joined(device_type: str, local_rank: int, **init: Any) -> Iterator[Communicator]:
    """A communicator over the default group, which is made, and destroyed afterwards, if there is none."""
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            if device_type == "cuda":
                torch.cuda.set_device(local_rank)
            dist.init_process_group("nccl" if device_type == "cuda" else "gloo", **init)
            cleanup.callback(dist.destroy_process_group)
        yield cleanup.enter_context(Communicator(device=device_type))


def on_processes(
    task: Task, ranks: int, device_type: str, prefixes: Sequence[Sequence[str]] = ()
) -> Generator[Any, None, None]:
    """`task` must be picklable, and `prefixes` may hold a command for each rank that runs it, such as `env X=1`.

    The first failure on any rank ends them all, and is raised here."""
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads), **os.environ}
    with ExitStack() as cleanup:
        # The store is a file without a name, so not even SIGKILL can leave it behind.
        cleanup.callback(os.close, store := os.memfd_create("thinreduce-store"))
        workers: dict[Any, tuple[int, subprocess.Popen[bytes]]] = {}
        for rank in range(ranks):
            ours, theirs = Pipe()
            cleanup.callback(ours.close)
            with theirs:
                # In a session of their own they miss the terminal's Ctrl-C, and this process ends them in order.
                process = subprocess.Popen(
                    [*(prefixes[rank] if prefixes else []), sys.executable, "-P", "-c", _WORKER, str(theirs.fileno())],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), store],
                    start_new_session=True,
                )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            workers[ours] = rank, process
        for connection, (rank, _) in workers.items():
            # Plain pickle, because multiprocessing's would move tensors into shared memory.
            connection.send_bytes(pickle.dumps((task, rank, ranks, device_type, f"file:///proc/self/fd/{store}")))
        yield from _collect(workers)


def frames_of(error: BaseException) -> list[tuple[str, str]]:
    """The module and the FILE:LINE of each frame of its traceback, including those in a rank's process."""
    own = [
        (frame.f_globals.get("__name__") or "", f"{frame.f_code.co_filename}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return own + vars(error).get("frames_in_rank", [])


def _collect(workers: dict[Any, tuple[int, "subprocess.Popen[bytes]"]]) -> Iterator[Any]:
    echo = None
    while workers:
        connection: Any
        for connection in wait(list(workers)):
            rank, process = workers[connection]
            try:
                kind, value = connection.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(f"rank {rank} died with exit status {process.wait()}") from None
            if kind == "item":
                yield value
                continue
            del workers[connection]
            if isinstance(value, CommAbortedError):
                echo = value  # The rank that caused it will report next.
            elif value is not None:
                raise value
    if echo:
        raise echo


def _serve() -> None:
    parent = Connection(int(sys.argv[1]))
    try:
        request = parent.recv_bytes()
    except (EOFError, OSError):
        return  # The parent is gone.

    def exit_with_parent() -> None:
        parent.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        task, rank, ranks, device_type, store = pickle.loads(request)
        with joined(device_type, rank, init_method=store, rank=rank, world_size=ranks) as comm:
            for item in task(comm):
                if rank == 0:
                    parent.send(("item", item))
    except Exception as error:
        error.add_note(f"raised in a rank's process:\n{traceback.format_exc()}")
        vars(error)["frames_in_rank"] = frames_of(error)
        with suppress(ConnectionError):
            parent.send(("end", error if _survives_pickling(error) else RuntimeError(traceback.format_exc())))
    else:
        parent.send(("end", None))


def _survives_pickling(error: Exception) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True
