"""The two ways to a quantizing group: the backend's name, and the launcher's wrapping of NCCL and Gloo groups.

PyTorch builds the plain group either way, so that it has every setting that it would otherwise have.
"""

import functools
import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

from ....configs.backend import BackendOptions
from .group import LEDGERS, QuantizingGroup
from .report import BackendReport, report_of

NAME = "thinreduce"
_c10d: Any = dist.distributed_c10d
_new_plain_group = _c10d._new_process_group_helper
_check_p2p_ops = _c10d._check_p2p_op_list
_launcher_options: BackendOptions | None = None


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def wrap_new_groups(options: BackendOptions) -> None:
    """From now on, NCCL and Gloo groups quantize too. They keep their backend's name, which programs look at."""
    global _launcher_options
    _launcher_options = options
    _c10d._new_process_group_helper = _new_wrapped_group


def backend_report(group: dist.ProcessGroup | None = None) -> BackendReport:
    """What this rank has quantized in `group`, or by default in all its groups, destroyed ones too."""
    if group is None:
        return report_of(LEDGERS)
    if not isinstance(group, QuantizingGroup):
        raise ValueError(f"this is not a group of the {NAME!r} backend, so it has no report")
    return report_of([group.ledger])


def _create(request: Any, pg_options: Any) -> QuantizingGroup:
    options, nccl_options = _split_options(pg_options)
    if nccl_options is not None and not isinstance(nccl_options, torch._C._distributed_c10d.Backend.Options):
        raise TypeError(f"pg_options must be a BackendOptions or NCCL's options, not {pg_options!r}")
    backend = dist.Backend("cpu:gloo,cuda:nccl" if _has_nccl() else "gloo")
    ranks, size = request.global_ranks_in_group, request.group_size
    plain, _ = _new_plain_group(
        size, request.group_rank, ranks, backend, request.store, request.group_id, nccl_options, request.timeout
    )
    _replace_in_registry(plain, None)  # The caller registers ours under the same name.
    return _wrap(plain, ranks, options)


@functools.wraps(_new_plain_group)
def _new_wrapped_group(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    request = inspect.signature(_new_plain_group).bind(*args, **kwargs).arguments
    asked = request["backend"]
    names = {pair.rpartition(":")[2] for pair in asked.split(",")}
    if not names <= {"nccl", "gloo", "undefined"}:
        return _new_plain_group(*args, **kwargs)
    options, request["backend_options"] = _split_options(request.get("backend_options"))
    if "nccl" in names and not _has_nccl():
        warnings.warn("NCCL needs a GPU and there is none, so Gloo stands in for it", stacklevel=1)
        request["backend"], request["backend_options"] = dist.Backend("gloo"), None
    plain, store = _new_plain_group(**request)
    if type(plain) is not dist.ProcessGroup:  # This rank is no member, or the group was there already.
        return plain, store
    group = _wrap(plain, request["global_ranks_in_group"], options)
    _replace_in_registry(plain, group)
    _c10d._world.pg_map[group] = asked, store
    return group, store


def _has_nccl() -> bool:
    # Unlike `is_available`, counting does not start CUDA, so the program can still fork.
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def _split_options(pg_options: Any) -> tuple[BackendOptions, Any]:
    """Ours, and those of the plain backend."""
    if isinstance(pg_options, BackendOptions):
        return pg_options, None
    if isinstance(world := dist.group.WORLD, QuantizingGroup):
        return world.options, pg_options
    return _launcher_options or BackendOptions(), pg_options


def _wrap(plain: dist.ProcessGroup, ranks: list[int], options: BackendOptions) -> QuantizingGroup:
    _c10d._check_p2p_op_list = _check_and_unwrap_p2p_ops
    return QuantizingGroup(plain, ranks or range(plain.size()), options)


def _check_and_unwrap_p2p_ops(ops: list[dist.P2POp]) -> None:
    """`batch_isend_irecv` coalesces only on a group of PyTorch's own class, and NCCL deadlocks in a ring without."""
    _check_p2p_ops(ops)
    for op in ops:
        group = op.group or dist.group.WORLD
        if isinstance(group, QuantizingGroup):
            op.group = group.plain


def _replace_in_registry(plain: dist.ProcessGroup, group: QuantizingGroup | None) -> None:
    world = _c10d._world
    name = world.pg_names[plain]
    _unregister_process_group(name)
    if group is not None:
        _register_process_group(name, group)
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        entry = table.pop(plain)
        if group is not None:
            table[group] = entry
    for tagged in world.tags_to_pg.values():
        tagged[:] = [group if each is plain else each for each in tagged if each is not plain or group is not None]
