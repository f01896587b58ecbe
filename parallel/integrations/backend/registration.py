"""The two ways to a group whose calls may be quantized: the backend's name, and the launcher.

PyTorch builds an NCCL or Gloo group either way, with every setting that it would otherwise have. The program gets that
very group, unless it has asked for every large sum to be quantized.
"""

import functools
import inspect
import sys
import warnings
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

from ....configs.backend import BackendOptions, Policy, policy_of
from ..recognition.calibrated import CalibrationFile
from ..recognition.patching import keep_checkpoints_exact, recognise
from .group import QuantizingGroup
from .quantizer import NAME, QUANTIZERS, Quantizer, names_plain_backends, quantizer_of
from .report import LEDGERS, BackendReport, report_of

_c10d: Any = dist.distributed_c10d
_new_plain_group = _c10d._new_process_group_helper


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def apply_to_all_groups(policy: Policy, calibration: CalibrationFile | None = None) -> None:
    """From now on, NCCL and Gloo groups follow `policy`. They keep their backend's name, which programs look at."""
    Quantizer.launcher_policy, Quantizer.launcher_calibration = policy, calibration
    _c10d._new_process_group_helper = _new_launched_group
    _start()


def backend_report(group: dist.ProcessGroup | None = None) -> BackendReport:
    """What this rank has quantized in `group`, or by default in all its groups, destroyed ones too."""
    if group is None:
        return report_of(LEDGERS)
    if (quantizer := quantizer_of(group)) is None:
        raise ValueError(f"this is not a group of the launcher or of the {NAME!r} backend, so it has no report")
    return report_of([quantizer.ledger])


def _create(request: Any, pg_options: Any) -> dist.ProcessGroup:
    policy, nccl_options = _split_options(pg_options)
    if nccl_options is not None and not isinstance(nccl_options, torch._C._distributed_c10d.Backend.Options):
        raise TypeError(f"pg_options must be a BackendOptions or NCCL's options, not {pg_options!r}")
    _start()
    backend = dist.Backend("cpu:gloo,cuda:nccl" if _has_nccl() else "gloo")
    ranks, size = request.global_ranks_in_group, request.group_size
    plain, _ = _new_plain_group(
        size, request.group_rank, ranks, backend, request.store, request.group_id, nccl_options, request.timeout
    )
    _replace_in_registry(plain, None)  # The caller registers the result under the same name.
    # The request leaves it out. The caller goes on to connect the device, which must happen only once.
    if device_id := sys._getframe(1).f_locals["device_id"]:
        plain.bound_device_id = plain._get_backend(device_id).bound_device_id = device_id
    return _wrap(plain, policy) if policy else plain


@functools.wraps(_new_plain_group)
def _new_launched_group(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    request = inspect.signature(_new_plain_group).bind(*args, **kwargs).arguments
    asked = request["backend"]
    if not names_plain_backends(asked):
        return _new_plain_group(*args, **kwargs)
    policy, request["backend_options"] = _split_options(request.get("backend_options"))
    if "nccl" in asked and not _has_nccl():
        warnings.warn("NCCL needs a GPU and there is none, so Gloo stands in for it", stacklevel=1)
        request["backend"], request["backend_options"] = dist.Backend("gloo"), None
    group, store = _new_plain_group(**request)
    if type(group) is dist.ProcessGroup:  # Otherwise this rank is no member, or the group was there already.
        if policy:
            _replace_in_registry(group, group := _wrap(group, policy))
        _c10d._world.pg_map[group] = asked, store
    return group, store


def _has_nccl() -> bool:
    # Unlike `is_available`, counting does not start CUDA, so the program can still fork.
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def _split_options(pg_options: Any) -> tuple[Policy | None, Any]:
    """The policy, if it needs the group to be wrapped, and the options of the plain backend."""
    if isinstance(pg_options, BackendOptions):
        return policy_of(pg_options), None
    policy = Quantizer.launcher_policy
    return policy if policy and policy.collectives else None, pg_options


@functools.cache
def _start() -> None:
    """PyTorch tells nobody when a group ends, and makes no call to us when it splits one."""
    group: Any = dist.ProcessGroup
    plain_shutdown, plain_abort, plain_split = group.shutdown, group.abort, group.split_group

    def shutdown(self: dist.ProcessGroup) -> None:
        try:
            if quantizer := QUANTIZERS.pop(self, None):
                quantizer.close()
        finally:
            plain_shutdown(self)

    def abort(self: dist.ProcessGroup) -> None:
        if quantizer := QUANTIZERS.get(self):
            quantizer.abort()
        plain_abort(self)

    def split_group(self: dist.ProcessGroup, *args: Any, opts: Any = None, **kwargs: Any) -> Any:
        policy, opts = _split_options(opts)
        plain = plain_split(self, *args, **kwargs, **({} if opts is None else {"opts": opts}))
        return _wrap(plain, policy) if plain is not None and policy else plain

    group.shutdown, group.abort, group.split_group = shutdown, abort, split_group
    recognise()


def _wrap(plain: dist.ProcessGroup, policy: Policy) -> QuantizingGroup:
    _batch_through_plain_groups()
    if "all_gather" in policy.collectives:
        keep_checkpoints_exact()
    return QuantizingGroup(plain, policy)


@functools.cache
def _batch_through_plain_groups() -> None:
    """Before torch 2.14, `batch_isend_irecv` coalesces only on PyTorch's own class, and an NCCL ring deadlocks without.

    Programs import that function by name, so its code is replaced, and not the name.
    """
    public: Any = inspect.unwrap(_c10d.batch_isend_irecv)
    batch = FunctionType(public.__code__, public.__globals__)

    def batch_on_copies(ops: Any) -> Any:
        _c10d._check_p2p_op_list(ops)
        if not isinstance(group := ops[0].group or dist.group.WORLD, QuantizingGroup):
            return batch(ops)
        if ops[0].tensor.is_cuda:
            group.quantizer.backlog.drain()  # NCCL orders a batch with the collectives.
        copies = [object.__new__(type(op)) for op in ops]
        for copy, op in zip(copies, ops, strict=True):
            vars(copy).update(vars(op), group=group.plain)
        return batch(copies)

    public.__globals__["_batch_on_copies"] = batch_on_copies
    public.__code__ = (lambda p2p_op_list: globals()["_batch_on_copies"](p2p_op_list)).__code__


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
