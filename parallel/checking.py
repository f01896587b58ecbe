"""`thinreduce.check`: `run_ranks` under the race checker."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..configs.checks import require_callable, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..kernels import layout
from ..kernels.signalling import Call, entry_kernel
from ..toolchain.check.detector import Detector
from ..toolchain.check.scheduler import Scheduler
from ..toolchain.check.shadow import Region
from ..toolchain.launcher import replacement_loader
from ..toolchain.specialization import Specialization, leaves
from .communicator import Communicator
from .link import Link
from .ranks import run_ranks
from .teams import ThreadTeam

Result = TypeVar("Result")


def check(
    fn: Callable[[Communicator], Result],
    world_size: int = 4,
    config: CommConfig | None = None,
    seed: int = 0,
    resident_programs: int = 256,
    workspace_bytes: int | None = None,
) -> list[Result]:
    """Like `run_ranks` on the CPU, but every kernel that a rank launches is watched.

    It raises `RaceError` or `DeadlockError` for a fault that a GPU could show, even if this run got the right answer.
    `seed` picks the schedule; even and odd seeds stress different things, so try one of each.
    At most `resident_programs` programs of a launch run at once, as on a GPU of that size.
    """
    return _run_watched(fn, world_size, config, seed, resident_programs, workspace_bytes)[0]


def traffic(fn: Callable[[Communicator], Any], world_size: int = 4, config: CommConfig | None = None) -> torch.Tensor:
    """The payload bytes that each rank really stores into each rank's workspace, as [sender, receiver].

    It counts the stores of a run under `check`. Signals are left out.
    """
    matrix = torch.zeros(world_size, world_size, dtype=torch.int64)
    for (rank, region), count in _run_watched(fn, world_size, config, 0, 256, None)[1].bytes_written.items():
        if region.owner is not None:
            matrix[rank, region.owner] += count
    return matrix


def _run_watched(
    fn: Callable[[Communicator], Result],
    world_size: int,
    config: CommConfig | None,
    seed: int,
    resident_programs: int,
    workspace_bytes: int | None,
) -> tuple[list[Result], Detector]:
    require_callable("fn", fn)
    require_positive_int("world_size", world_size)
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    require_positive_int("resident_programs", resident_programs)
    timeout_s = config_or_default(config).timeout_s or ThreadTeam.default_timeout_s
    scheduler = Scheduler(world_size, seed, resident_programs, timeout_s, _describe_launch)

    def watched(comm: Communicator) -> Result:
        replacement_loader.set(loader := scheduler.loader(comm.rank))
        if isinstance(comm._transport, Link):
            comm._transport.loader = loader  # Threads that the rank starts do not inherit its context.
        try:
            result = fn(comm)
            comm.close()
            return result
        finally:
            scheduler.retire(comm.rank)

    try:
        results = run_ranks(watched, world_size, "cpu", config, workspace_bytes)
    except BaseException as error:
        # A fault explains whatever a rank raised after it, be that our own unwinding or the user's assertion.
        if (fault := scheduler.close()) and isinstance(error, Exception):
            raise fault from None
        raise
    if fault := scheduler.close():
        raise fault
    return results, scheduler.detector


def _describe_launch(specialization: Specialization, args: Sequence[Any]) -> tuple[str, list[Region]]:
    kernel = specialization.kernel
    regions = list(_communicator_regions(args[0])) if isinstance(args[0], Call) else []
    names = kernel.arg_names
    if kernel is entry_kernel:
        kernel = dict(specialization.constants)[2,]
        names, args = kernel.arg_names[1:], args[1]
    for name, arg in zip(names, args, strict=True):
        if not isinstance(arg, Call):
            regions += [_tensor_region(name, leaf) for leaf in leaves([arg]) if isinstance(leaf, torch.Tensor)]
    return kernel.__name__, regions


def _communicator_regions(call: Call) -> Iterator[Region]:
    """Of each workspace, a call may touch the control words and its own half of the data."""
    number = int(call.local_ptr[layout.COUNTERS.value])
    for rank, start in enumerate(call.addresses_ptr.tolist()):
        data = start + layout.CONTROL_BYTES + number % 2 * call.workspace_bytes
        yield Region(f"rank {rank}'s workspace", data, data + call.workspace_bytes, start, number, rank)
        yield Region(f"rank {rank}'s control words", start, start + layout.CONTROL_BYTES, start, label=_label_control)
    yield _tensor_region("the table of workspaces", call.addresses_ptr)
    yield _tensor_region("the status words", call.status_ptr)


def _tensor_region(name: str, tensor: torch.Tensor) -> Region:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return Region(name, tensor.data_ptr(), tensor.data_ptr() + nbytes, tensor.untyped_storage().data_ptr())


def _label_control(offset: int, word: int | None) -> str | None:
    """With a word, it describes what a waiting program sees, and is empty for words that no wait is held up by."""
    index = offset // 8
    if index >= layout.FLAGS.value:
        line, writer = divmod(index - layout.FLAGS.value, layout.MAX_RANKS.value)
        flag = f"the flag from rank {writer} on channel {line % layout.CHANNELS.value}"
        if word is None:
            return flag
        call, count = divmod(word, 1 << layout.COUNT_BITS.value)
        return f"{flag} at count {count} of call {call + 1}" if word else f"{flag} never set"
    if index >= layout.MAILBOXES.value:
        writer, position = divmod(index - layout.MAILBOXES.value, layout.MAILBOX_WORDS.value)
        if word is None:
            return f"the mailbox of rank {writer}"
        is_first_of_signature = position in (0, layout.SIGNATURE_WORDS.value)
        return f"no signature from rank {writer}" if is_first_of_signature and not word else ""
    return "the call counters" if word is None else None
