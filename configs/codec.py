"""How values are represented on the wire."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .checks import require_callable, require_group_size, require_jit, require_mapping

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8)
_PARAMETER_DTYPES = (*_SCALE_DTYPES, torch.int64)
_MOST_GROUP_VALUES = 8
_TAKEN_NAMES = ("seed", "positions", "values", "type")  # The last two are attributes of Triton's tuples.


class GroupValue(NamedTuple):
    """Something that travels with each group's codes."""

    name: str
    dtype: torch.dtype
    per_group: int = 1

    def shape(self, groups: int) -> tuple[int, ...]:
        return (groups,) if self.per_group == 1 else (groups, self.per_group)


class _Frozen(Mapping[str, Any]):
    """Kernels and signatures are made from a codec's mappings once, so a later change would not reach them."""

    def __init__(self, items: dict[str, Any]) -> None:
        self._items = items

    def __getitem__(self, name: str) -> Any:
        value = self._items[name]
        return value.clone() if isinstance(value, torch.Tensor) else value

    def __setitem__(self, name: str, value: Any) -> None:
        raise TypeError(f"a codec cannot change: make one with another {name!r}, with dataclasses.replace")

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Codec:
    """A pair of Triton functions with their PyTorch twins. Values are fp32 tensors of shape [groups, group_size].

    If the last parameter of `encode` or `decode` is named `context`, it and its twin get `context.seed`,
    `context.positions` and the `parameters`. See docs/codecs.md.

    Attributes:
        name: Labels results and figures.
        bits: Bits per code, from 2 to 8: the low ones of each uint8. None sends the values in the tensor's own dtype.
        encode: `encode(values) -> (codes, scales)`: uint8 codes, and one scale per group.
        decode: `decode(codes, scales) -> values`.
        reference_encode: `encode` in PyTorch, giving the same bits. Only the references need it.
        reference_decode: `decode` in PyTorch, likewise.
        error: `error(magnitudes)` bounds `|decode(encode(x)) - x|` for every x with `|x| <= magnitudes`, in fp64.
            Only `error_bound` needs it.
        group_size: Values per scale, unless the config says otherwise.
        scale_dtype: How scales travel. With None they are not sent, and `decode` gets ones.
        rotated: Whether each group is rotated before `encode` and back after the last `decode`.
        group_sizes: The only group sizes that it can take, if there are limits.
        group_values: Takes the place of the scale: a dtype, or `(dtype, count)`, for each name. `encode` returns them
            after the codes and `decode` takes them after the codes, in this order, as [groups] or [groups, count].
        parameters: Numbers and tensors for the context, by name. A kernel gets a pointer for a tensor.
        seed: What the context's seeds derive from.
    """

    name: str
    bits: int | None
    encode: Any
    decode: Any
    reference_encode: Callable[..., tuple[torch.Tensor, ...]] | None = None
    reference_decode: Callable[..., torch.Tensor] | None = None
    error: Callable[[torch.Tensor], torch.Tensor] | None = None
    group_size: int = 128
    scale_dtype: torch.dtype | None = torch.float32
    rotated: bool = False
    group_sizes: tuple[int, ...] | None = None
    group_values: Mapping[str, torch.dtype | tuple[torch.dtype, int]] = field(default_factory=dict)
    parameters: Mapping[str, torch.Tensor | int | float] = field(default_factory=dict)
    seed: int = 0
    # A quicker way for a GPU to decode and unrotate. A copy has none, since it may decode otherwise.
    shortcut: Any = field(default=None, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a codec needs a name, not {self.name!r}")
        if self.bits is not None and (not isinstance(self.bits, int) or not 2 <= self.bits <= 8):
            raise ValueError(f"bits must be an integer from 2 to 8, or None, not {self.bits!r}")
        if self.rotated and self.bits is None:
            raise ValueError("rotated values may not fit the tensor's dtype, so a rotated codec needs bits")
        if self.scale_dtype not in (*_SCALE_DTYPES, None):
            raise ValueError(f"scale_dtype must be None or one of {_SCALE_DTYPES}, not {self.scale_dtype!r}")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be an integer from 0 to 2^32 - 1, not {self.seed!r}")
        require_group_size(self.group_size)
        for name in ("encode", "decode"):
            require_jit(name, getattr(self, name))
            if self.reference_encode is not None or self.reference_decode is not None:
                require_callable(f"reference_{name}", getattr(self, f"reference_{name}"))
        for name, checked in (("group_values", _checked_group_value), ("parameters", _checked_parameter)):
            require_mapping(name, getattr(self, name))
            items = {key: checked(key, each) for key, each in getattr(self, name).items()}
            object.__setattr__(self, name, _Frozen(items))
        if len(self.group_values) > _MOST_GROUP_VALUES:
            raise ValueError(f"a codec has at most {_MOST_GROUP_VALUES} group_values, not {len(self.group_values)}")
        if self.parameters and not has_context(self):
            raise ValueError("parameters arrive in the context, so encode or decode needs a last parameter `context`")

    def __repr__(self) -> str:
        return f"Codec({self.name!r})"

    @property
    def has_reference(self) -> bool:
        return self.reference_encode is not None

    def round_trip(self, values: torch.Tensor, dtype: torch.dtype, seed: int = 0, start: int = 0) -> torch.Tensor:
        """What a peer decodes when these values of a `dtype` tensor are sent, in PyTorch.

        The context gets `seed`, and positions from `start` on.
        """
        if self.reference_encode is None or self.reference_decode is None:
            raise ValueError(f"{self} has no reference_encode and reference_decode, so it has no reference")
        context = _reference_context(self, values, seed, start) if has_context(self) else None
        encoded = self._call_reference("encode", context, values)
        sent = sent_with_codes(self)
        if not isinstance(encoded, tuple | list) or len(encoded) != 1 + max(1, len(sent)):
            raise ValueError(f"{self}: reference_encode must return ({', '.join(returned_names(self))})")
        codes, *scales = encoded
        _require_shape(self, "reference_encode must return codes", codes, values.shape)
        for each, found in zip(sent if self.group_values else [], scales, strict=False):
            _require_shape(self, f"reference_encode must return {each.name}", found, each.shape(len(values)))
        scales = [scales[index].to(each.dtype) for index, each in enumerate(sent)] or [torch.ones_like(scales[0])]
        codes = codes.to(torch.uint8) & (2**self.bits - 1) if self.bits else codes.to(dtype)
        decoded: torch.Tensor = self._call_reference("decode", context, codes, *scales)
        _require_shape(self, "reference_decode must return values", decoded, values.shape)
        return decoded

    def _call_reference(self, role: str, context: SimpleNamespace | None, *tensors: torch.Tensor) -> Any:
        function = getattr(self, role)
        try:
            return getattr(self, f"reference_{role}")(*tensors, *([context] if takes_context(function) else []))
        except TypeError as error:
            names = ", ".join(function.arg_names)
            raise TypeError(f"{self}: reference_{role} gets ({names}), as {role} does, and raised: {error}") from error


def takes_context(function: Any) -> bool:
    return list(function.arg_names[-1:]) == ["context"]


def has_context(codec: Codec) -> bool:
    return takes_context(codec.encode) or takes_context(codec.decode)


def sent_with_codes(codec: Codec) -> list[GroupValue]:
    if not codec.group_values:
        return [GroupValue("scales", codec.scale_dtype)] if codec.scale_dtype else []
    kinds = codec.group_values.items()
    return [GroupValue(name, *kind) if isinstance(kind, tuple) else GroupValue(name, kind) for name, kind in kinds]


def returned_names(codec: Codec) -> list[str]:
    """What `encode` returns and `decode` takes."""
    return ["codes", *(codec.group_values or ["scales"])]


def _reference_context(codec: Codec, values: torch.Tensor, seed: int, start: int) -> SimpleNamespace:
    positions = torch.arange(start, start + values.numel(), device=values.device).view(values.shape)
    return SimpleNamespace(seed=seed, positions=positions, **parameters_on(codec, values.device))


def parameters_on(codec: Codec, device: torch.device) -> dict[str, Any]:
    return {
        name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in codec.parameters.items()
    }


def _require_shape(codec: Codec, subject: str, found: Any, wanted: tuple[int, ...]) -> None:
    if not isinstance(found, torch.Tensor) or found.shape != wanted:
        what = list(found.shape) if isinstance(found, torch.Tensor) else f"a {type(found).__name__}"
        raise ValueError(f"{codec}: {subject} of shape {list(wanted)}, not {what}")


def _checked_group_value(name: Any, kind: Any) -> Any:
    _require_name("group_values", name, ("codes", "context"))
    dtype, count = kind if isinstance(kind, tuple) and len(kind) == 2 else (kind, 1)
    if dtype not in _SCALE_DTYPES or not isinstance(count, int) or count < 1 or count & (count - 1):
        raise ValueError(
            f"group_values[{name!r}] must be one of {_SCALE_DTYPES}, alone or paired with a count that is a power of "
            f"two, not {kind!r}"
        )
    return kind


def _checked_parameter(name: Any, value: Any) -> Any:
    _require_name("parameters", name, _TAKEN_NAMES)
    if isinstance(value, torch.Tensor) and value.dtype in _PARAMETER_DTYPES and value.numel():
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float32, device="cpu").item()  # As a kernel gets it.
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return value
    raise ValueError(
        f"parameters[{name!r}] must be a float, a 32-bit integer, or a tensor with elements of one of "
        f"{_PARAMETER_DTYPES}, not {value!r:.60}"
    )


def _require_name(subject: str, name: Any, taken: tuple[str, ...]) -> None:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_") or name in taken:
        raise ValueError(f"{subject} needs Python names other than {', '.join(taken)}, not {name!r}")
