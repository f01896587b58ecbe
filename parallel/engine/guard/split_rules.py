"""Where an op's result is split, given where its operands are. An op that would mix the ranks' parts has no answer.

Each rule says which dimension of the result each dimension of an operand becomes, or that the op works along it.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """The whole tensor's `dim` is laid out as [outer, ranks, rest], as where heads are merged with the batch."""

    dim: int
    outer: int = 1


# After a reshape, dimensions of length 1 can leave several readings. Any one that works is accepted.
Places = frozenset[Place]
# A sum or mean over a rank's own tokens. It is right as a loss or a gradient, since those are averaged over the ranks.
PARTIAL: Places = frozenset()
Operand = tuple[torch.Tensor, Places | None]


class MixingError(RuntimeError):
    """Says what the code does that would be wrong on a rank's part."""


class UnknownOpError(MixingError):
    """The op may be right, but there is no rule for it."""


RESHAPES = {"view", "_unsafe_view", "reshape", "unflatten", "_reshape_alias", "view_as_complex", "view_as_real"}
MATMULS = {"mm", "bmm", "addmm", "baddbmm", "matmul"}
ATTENTION = "scaled_dot_product_attention"
_UNTAGGED_POINTWISE = """_to_copy to type_as float contiguous copy alias detach lift_fresh expand fill zero masked_fill
    where empty_like zeros_like ones_like full_like rand_like randn_like randint_like bernoulli uniform normal
    exponential random native_dropout dropout _prelu_kernel hardswish log_sigmoid_forward rrelu_with_noise floor_divide
    complex polar _conj __and__ __or__ fake_quantize_per_tensor_affine_cachemask"""
_TRAILING = {"tril": 2, "triu": 2, "linear": 1}  # How many of the last dimensions these work along.
_SHIFTS_DIMS = {"unsqueeze", "stack"}
# A cache of keys, or a buffer to fill, holds this rank's part although nothing marks it.
_TAKES_UNMARKED_PARTS = {"cat", "bmm", "matmul", "baddbmm", ATTENTION}
_LINEAR = """to type_as _to_copy float contiguous clone detach alias t transpose permute squeeze unsqueeze stack sum
    mean add sub neg"""
_FILLS = {"copy", "index_copy", "index_put", "_index_put_impl", "scatter", "slice_scatter"}


@functools.cache
def is_pointwise(name: str) -> bool:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []
    is_tagged = any(torch.Tag.pointwise in each.tags for each in overloads) and name not in ("max", "min", "equal")
    return is_tagged or name in _UNTAGGED_POINTWISE.split()


def places_after(name: str, arguments: dict[str, Any], operands: Sequence[Operand], result: torch.Tensor) -> Places:
    """`name` has no trailing underscore, and `arguments` have the names that ATen gives them. Raises `MixingError`."""
    first, places = operands[0]
    if places and is_pointwise(name) and all(each == places and x.shape == result.shape for x, each in operands):
        return places  # The usual case, made fast.
    if name in RESHAPES or (name == "squeeze" and "dim" not in arguments):
        found = {new for old in places or () for new in _reshaped(first.shape, old, result.shape, arguments)}
        return _unless_empty(found, f"{name} takes a fixed number of groups from the split dimension")
    if name.startswith("new_"):
        same = (each for each in places or () if first.shape[each.dim] == result.shape[each.dim] > 1)
        return frozenset(same if first.dim() == result.dim() else ())

    targets = [_targets(name, arguments, x, at, len(operands), result) for at, (x, _) in enumerate(operands)]
    readings = [
        {new for old in places if (new := _moved(name, arguments, x, old, dims, result))}
        for (x, places), dims in zip(operands, targets, strict=True)
        if places
    ]
    found = set(_unless_empty(set.intersection(*readings), f"{name} works along the split dimension"))
    for at, ((x, places), dims) in enumerate(zip(operands, targets, strict=True)):
        is_part = (name in _FILLS and at == 0) or (name in _TAKES_UNMARKED_PARTS and not _is_bias(name, arguments, x))
        if not (places or is_part):
            found = {each for each in found if each.dim not in dims or _is_uniform(x, dims.index(each.dim))}
    return _unless_empty(found, f"{name} takes a tensor that is the same on every rank, in place of a part")


def require_linear(name: str, operands: Sequence[Operand], is_loss_or_gradient: bool) -> None:
    """For an op that takes a `PARTIAL` value. Only a linear one commutes with the mean over the ranks."""
    partial = [at for at, (_, places) in enumerate(operands) if places == PARTIAL]
    scales = (name == "mul" and len(partial) == 1) or (name == "div" and partial == [0])
    is_linear = scales or name in RESHAPES or name in _LINEAR.split()
    if any(places for _, places in operands) or not (is_linear and is_loss_or_gradient):
        raise MixingError(f"{name} takes a sum or mean that has only this rank's part of the split dimension")


def _unless_empty(places: set[Place], fault: str) -> Places:
    if not places:
        raise MixingError(fault)
    return frozenset(places)


def _is_bias(name: str, arguments: dict[str, Any], x: torch.Tensor) -> bool:
    if name == "baddbmm":
        return x is arguments["self"] and arguments["beta"] != 0
    return x is arguments.get("attn_mask")


def _is_uniform(x: torch.Tensor, dim: int) -> bool:
    """The values are read only for a tensor such as `torch.zeros(part.shape)`, which is rare."""
    return x.shape[dim] <= 1 or x.stride(dim) == 0 or bool((x == x.narrow(dim, 0, 1)).all())


def _moved(
    name: str, arguments: dict[str, Any], x: torch.Tensor, old: Place, dims: list[int | None], result: torch.Tensor
) -> Place | None:
    length, dim = x.shape[old.dim], dims[old.dim]
    if name == "slice" and dim is None:
        # Every n-th element of each part is every n-th of the whole.
        start, end, step = arguments["start"] or 0, arguments["end"], arguments["step"]
        is_to_end = end is None or end >= (length if arguments.get("has_checked_bounds") else sys.maxsize)
        return old if 0 <= start < step and is_to_end and length // old.outer % step == 0 else None
    if dim is None:
        return None
    if name == "repeat" and result.shape[dim] != length:
        return Place(dim, old.outer * result.shape[dim] // length)
    # Query heads may share their keys.
    return Place(dim, old.outer) if result.shape[dim] == length or name == ATTENTION else None


def _targets(
    name: str, arguments: dict[str, Any], x: torch.Tensor, at: int, count: int, result: torch.Tensor
) -> list[int | None]:
    """For each dimension of the operand `x`, that of the result, or None if the op works along it."""
    rank, new_rank = x.dim(), result.dim()
    aligned: list[int | None] = list(range(new_rank - rank, new_rank))  # As in broadcasting.
    if is_pointwise(name) or name == "repeat" or not rank:
        return aligned
    if name in MATMULS:
        if rank > 1 and at >= count - 2:
            aligned[-1 if at == count - 2 else -2] = None
        return aligned if rank > 1 or at < count - 2 else [None]
    if name == "linear" and x is not arguments["input"]:
        return [None] * rank
    if name in ("t", "transpose", "permute"):
        order = [dim % rank for dim in arguments.get("dims", range(rank))]
        if name != "permute":
            first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return [order.index(dim) for dim in range(rank)]
    if "indices" in arguments and isinstance(indices := arguments["indices"], list | tuple):
        return _indexed(name, indices, x, x is arguments["self"], new_rank)

    along = _works_along(name, arguments, rank)
    if name in _SHIFTS_DIMS:
        return [dim + (dim >= arguments["dim"] % new_rank) for dim in range(rank)]
    if x is arguments.get("index") and name.startswith("index_"):
        return [None]
    if rank == new_rank:
        return [None if dim in along else dim for dim in range(rank)]
    kept = [dim for dim in range(rank) if dim not in along]
    return [kept.index(dim) if dim in kept and len(kept) == new_rank else None for dim in range(rank)]


def _works_along(name: str, arguments: dict[str, Any], rank: int) -> set[int]:
    if name == "constant_pad_nd":
        return {rank - 1 - at // 2 for at, width in enumerate(arguments["pad"]) if width}
    if name == ATTENTION:
        return {rank - 2, rank - 1}
    if name == "convolution":
        return set(range(1, rank))
    if name in _TRAILING or "normalized_shape" in arguments:
        return set(range(rank - (_TRAILING.get(name) or len(arguments["normalized_shape"])), rank))
    for key in ("dim", "dims", "dimension"):
        if key in arguments:
            dims = [arguments[key]] if isinstance(arguments[key], int) else arguments[key]
            return {dim % rank for dim in dims or range(rank)}
    if name in ("sum", "mean", "max", "min", "all", "any", "prod", "median", "nonzero", "masked_select", "dot"):
        return set(range(rank))
    raise UnknownOpError(f"{name} may mix the parts")


def _indexed(name: str, indices: Sequence[Any], x: torch.Tensor, is_self: bool, new_rank: int) -> list[int | None]:
    """For `x[..., index]`, which reads or writes."""
    is_indexed: list[bool] = []
    for each in indices:
        is_indexed += [each is not None] * (each.dim() if each is not None and each.dtype == torch.bool else 1)
    rank, first, last = x.dim(), is_indexed.index(True), len(is_indexed) - 1 - is_indexed[::-1].index(True)
    is_index = any(x is each for each in indices)
    if name != "index" and sum(each is not None for each in indices) == 1 and indices[first].dtype == torch.bool:
        if is_self or is_index:  # A masked fill.
            return [dim + (first if is_index else 0) for dim in range(rank)]
        return [None] * rank
    if is_index or not all(is_indexed[first : last + 1]):
        return [None] * rank
    # What follows the indexed dimensions keeps its distance from the end.
    after = (rank if is_self else new_rank) - 1 - last
    leads = is_self or rank == new_rank
    return [
        dim + new_rank - rank if dim >= rank - after else dim if dim < first and leads else None for dim in range(rank)
    ]


def _reshaped(shape: Sequence[int], old: Place, new: Sequence[int], arguments: dict[str, Any]) -> list[Place]:
    """A reshape keeps the number of elements that come before the ranks' axis."""
    before, rest = math.prod(shape[: old.dim]) * old.outer, shape[old.dim] // old.outer
    found, leading, has_more_dims = [], 1, len(new) > len(shape)
    for dim, length in enumerate(new):
        if leading and before % leading == 0 and length % (outer := before // leading or 1) == 0:
            # A longer axis shrinks to 1 only where it is cut into heads, and a rank has just one.
            is_one_head = length == 1 and (has_more_dims or dim == old.dim) and rest in new[dim + 1 : dim + 2]
            if length > outer or rest == 1 or is_one_head:
                found.append(Place(dim, outer))
        leading *= length
    # A size that is -1 or a `PartLength` would grow with the whole. So the groups of `view(..., 4, -1)` span ranks.
    growing = [dim for dim, size in enumerate(arguments.get("size", ())) if size == -1 or type(size) is not int]
    if told := [each for each in found if each.dim in growing]:
        return told if has_more_dims else found
    last = found[-1].dim if found else len(new)
    return [] if any(dim > last and math.prod(new[last : dim + 1]) <= rest for dim in growing) else found
