"""Starts one process per rank, each of which runs a generator and streams its items back. None outlives its caller."""

import importlib.util
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkProcess
from typing import Any

import torch
import torch.distributed as dist

from ...configs.comm import CommConfig
from ...parallel.communicator import Communicator, gather_values
from ...parallel.errors import CommAbortedError

Task = Callable[[Communicator], Iterable[Any]]
Prefixes = Sequence[Sequence[str]]  # For each rank, a command that runs it, such as `env X=1`.
# Unlike multiprocessing's spawn, this does not import the caller's main module, which a script need not guard.
_WORKER = [sys.executable, "-P", "-c", f"import sys; from {__name__} import _serve; _serve(int(sys.argv[1]))"]
# The import changes no call. Without its exit hook, Gloo's threads abort PyTorch's exit now and then.
_RUN_PLAINLY = "import runpy, sys, thinreduce; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


class UnsendableError(TypeError):
    """The task holds something that cannot be copied to another process."""


class _Fork(ForkProcess):
    def wait(self, timeout: float | None = None) -> int | None:
        self.join(timeout)
        return self.exitcode


@dataclass(frozen=True)
class Rank:
    """An iterator over what one rank yields. It raises the rank's error."""

    number: int
    process: Any  # With the `pid`, `kill` and `wait` of a `subprocess.Popen`.
    connection: Connection

    def __next__(self) -> Any:
        try:
            kind, value = self.connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"rank {self.number} died with exit status {self.process.wait()}") from None
        if kind == "end":
            raise value or StopIteration
        return value

    def end(self) -> None:
        """Kills it, and whatever it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()


@contextmanager
def start_ranks(
    task: Task,
    ranks: int,
    device_type: str,
    config: CommConfig | None = None,
    prefixes: Prefixes = (),
    fork: bool = False,
) -> Iterator[list[Rank]]:
    """Each rank runs `task` with a communicator that has `config`.

    `fork` saves the seconds of importing PyTorch, but is safe only in a process that has no thread pool and no CUDA.
    """
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads), **os.environ}
    with ExitStack() as cleanup:
        # The store is a file without a name, so not even SIGKILL can leave it behind.
        cleanup.callback(os.close, store := os.memfd_create("thinreduce-store"))
        request = _pickled((task, ranks, device_type, config, f"file:///proc/self/fd/{store}"))
        started: list[Rank] = []
        for rank in range(ranks):
            ours, theirs = Pipe()
            cleanup.callback(ours.close)
            with theirs:
                if fork:
                    inherited = [ours, *(each.connection for each in started)]
                    process: Any = _Fork(target=_serve_forked, args=(theirs.fileno(), inherited, environment))
                    process.start()
                else:
                    # In a session of their own they miss the terminal's Ctrl-C, and this process ends them in order.
                    process = subprocess.Popen(
                        [*(prefixes[rank] if prefixes else []), *_WORKER, str(theirs.fileno())],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno(), store],
                        start_new_session=True,
                    )
            started.append(Rank(rank, process, ours))
            cleanup.callback(started[-1].end)
        for each in started:
            each.connection.send((each.number, request))
        yield started


def on_processes(task: Task, ranks: int, device_type: str, prefixes: Prefixes = ()) -> Generator[Any, None, None]:
    """Yields rank 0's items. The first failure on any rank ends them all, and is raised here."""
    with start_ranks(task, ranks, device_type, prefixes=prefixes) as started:
        running: dict[Any, Rank] = {rank.connection: rank for rank in started}
        echo = None
        while running:
            for connection in wait(list(running)):
                try:
                    item = next(running[connection])
                except StopIteration:
                    del running[connection]
                except CommAbortedError as error:
                    del running[connection]
                    echo = error  # The rank that caused it will report next.
                else:
                    if running[connection].number == 0:
                        yield item
        if echo:
            raise echo


def run_program(
    script_and_arguments: Sequence[str],
    ranks: int,
    launcher_flags: Sequence[str] | None = None,
    prefixes: Prefixes = (),
    address: str = "127.0.0.1",
    timeout_s: float | None = None,
) -> str:
    """Runs a script as torchrun would, and returns what rank 0 prints. `address` is that of rank 0.

    With `launcher_flags`, even empty ones, it goes through `thinreduce.run`.
    """
    start = ["-P", "-c", _RUN_PLAINLY] if launcher_flags is None else ["-m", "thinreduce.run", *launcher_flags]
    command = [sys.executable, *start, *script_and_arguments]

    def run(comm: Communicator) -> Iterator[str]:
        with socket.create_server((address if comm.rank == 0 else "127.0.0.1", 0)) as unused:
            port = gather_values(comm, unused.getsockname()[1])[0]
        place = {"RANK": str(comm.rank), "LOCAL_RANK": str(comm.rank), "WORLD_SIZE": str(ranks)}
        environment = place | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, timeout=timeout_s)
        if done.returncode:
            raise RuntimeError(f"rank {comm.rank} failed with exit status {done.returncode}, for the reason above")
        yield done.stdout.decode()

    return "".join(on_processes(run, ranks, "cpu", prefixes))


@contextmanager
def joined(device_type: str, local_rank: int, config: CommConfig | None = None, **init: Any) -> Iterator[Communicator]:
    """A communicator over the default group, which is made, and destroyed afterwards, if there is none."""
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            if device_type == "cuda":
                torch.cuda.set_device(local_rank)
            dist.init_process_group("nccl" if device_type == "cuda" else "gloo", **init)
            cleanup.callback(dist.destroy_process_group)
        yield cleanup.enter_context(Communicator(device=device_type, config=config))


def frames_of(error: BaseException) -> list[tuple[str, str]]:
    """The module and the FILE:LINE of each frame of its traceback, including those in a rank's process."""
    own = [
        (frame.f_globals.get("__name__") or "", f"{frame.f_code.co_filename}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return own + vars(error).get("frames_in_rank", [])


def _pickled(request: object) -> bytes:
    """Not by multiprocessing's pickler, which would move tensors into shared memory."""
    if not importlib.util.find_spec("cloudpickle"):  # The GPU report needs only what can be imported by name.
        return pickle.dumps(request)
    from .by_value import ByValue

    try:
        return pickle.dumps(ByValue(request))
    except Exception as error:  # Pickling runs the user's code, which may raise anything.
        raise UnsendableError(str(error)) from error


def _serve_forked(descriptor: int, inherited: list[Connection], environment: dict[str, str]) -> None:
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)  # Rebuilds the thread pool, before two of Gloo's threads race to.
    for connection in inherited:
        connection.close()  # Otherwise no rank would see the parent go.
    _serve(os.dup(descriptor))


def _serve(descriptor: int) -> None:
    parent = Connection(descriptor)
    try:
        rank, request = parent.recv()
    except (EOFError, OSError):
        return  # The parent is gone.

    def exit_with_parent() -> None:
        parent.poll(None)
        with suppress(ProcessLookupError):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        task, ranks, device_type, config, store = pickle.loads(request)
        with joined(device_type, rank, config, init_method=store, rank=rank, world_size=ranks) as comm:
            for item in task(comm):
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
