"""Where each parameter lies in FSDP2's flat buffers. FSDP does not say, so it comes from its private records."""

from collections.abc import Container, Iterable
from typing import Any

from .exemptions import BufferLayout, is_small


def gradient_layout(records: Iterable[Any], exempt: Container[Any] = ()) -> BufferLayout:
    """A record is what FSDP keeps about one parameter."""
    return tuple((shard_length(each), each in exempt or is_small(each.sharded_param)) for each in records)


def parameter_layout(records: Iterable[Any], exempt: Container[Any] = ()) -> BufferLayout:
    return tuple(
        (length, each in exempt or is_small(each.sharded_param))
        for each in records
        for length in _gathered_lengths(each)
    )


def shard_length(parameter: Any) -> int:
    return parameter.padded_sharded_param_size.numel()


def _gathered_lengths(parameter: Any) -> list[int]:
    """A tensor subclass with `fsdp_pre_all_gather` sends tensors of its own choice."""
    if hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather"):
        return [size.numel() for size in parameter._extensions_data.all_gather_input_sizes]
    return [shard_length(parameter)]
