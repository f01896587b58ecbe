"""`thinreduce.check`: `run_ranks` under the race checker."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..configs.checks import require_callable, require_positive_int
from ..configs.comm import CommConfig, config_or_default
from ..kernels import layout
from ..kernels.signalling import Call, entry_kernel
from ..toolchain.check.scheduler import Scheduler
from ..toolchain.check.shadow import Region
from ..toolchain.launcher import replacement_loader
from ..toolchain.specialization import Specialization, leaves
from .communicator import Communicator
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
    require_callable("fn", fn)
    require_positive_int("world_size", world_size)
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    require_positive_int("resident_programs", resident_programs)
    timeout_s = config_or_default(config).timeout_s or ThreadTeam.default_timeout_s
    scheduler = Scheduler(world_size, seed, resident_programs, timeout_s, _describe_launch)

    def watched(comm: Communicator) -> Result:
        replacement_loader.set(scheduler.loader(comm.rank))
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
    return results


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
    def label(offset: int, word: int | None) -> str | None:
        return _label_workspace(offset, word, call.workspace_bytes)

    for rank, start in enumerate(call.addresses_ptr.tolist()):
        end, data = start + call.local_ptr.nbytes, start + layout.CONTROL_BYTES
        yield Region(f"rank {rank}'s workspace", start, end, start, data, label)
    yield _tensor_region("the table of workspaces", call.addresses_ptr)
    yield _tensor_region("the status words", call.status_ptr)


def _tensor_region(name: str, tensor: torch.Tensor) -> Region:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return Region(name, tensor.data_ptr(), tensor.data_ptr() + nbytes, tensor.untyped_storage().data_ptr())


def _label_workspace(offset: int, word: int | None, half_bytes: int) -> str | None:
    """With a word, it describes what a waiting program sees, and is empty for words that no wait is held up by."""
    index = offset // 8
    if index >= layout.DATA.value:
        half, byte = divmod(offset - layout.CONTROL_BYTES, half_bytes)
        return f"byte {byte} of the data of {'odd' if half else 'even'} calls" if word is None else None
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
