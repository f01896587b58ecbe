"""Splits a flat buffer of parameters or gradients into a quantized message and an exact one, for the exempt."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import nn

from ...configs.units import cdiv

Exempt = Iterable[nn.Parameter | nn.Module] | nn.Parameter | nn.Module | Callable[[nn.Parameter], bool]


class Exemptions:
    """An `exempt` argument, for `parameter in exemptions`. Copied together with a model, it names the copy's."""

    def __init__(self, exempt: Exempt) -> None:
        self.listed: set[nn.Parameter] = set()
        self._predicate: Callable[[nn.Parameter], bool] | None = None
        if callable(exempt) and not isinstance(exempt, nn.Module):
            is_local = "<" in getattr(exempt, "__qualname__", "")
            self._predicate = _LocalFunction(exempt) if is_local else exempt
            return
        is_several = isinstance(exempt, Iterable) and not isinstance(exempt, nn.Module | torch.Tensor | str)
        for item in exempt if is_several else [exempt]:  # type: ignore[union-attr]
            if not isinstance(item, nn.Module | nn.Parameter):
                raise TypeError(f"exempt takes parameters, modules or a function of a parameter, not {item!r:.60}")
            self.listed.update(item.parameters() if isinstance(item, nn.Module) else [item])

    def __contains__(self, parameter: nn.Parameter) -> bool:
        return parameter in self.listed if self._predicate is None else bool(self._predicate(parameter))


@dataclass(frozen=True)
class _LocalFunction:
    """Pickle rejects a lambda or a nested function, which must not keep the model that it serves from being saved."""

    function: Callable[[nn.Parameter], bool]

    def __call__(self, parameter: nn.Parameter) -> bool:
        return self.function(parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalFunction, (_was_not_saved,)


def _was_not_saved(parameter: nn.Parameter) -> NoReturn:
    raise ValueError("exempt was a lambda or a nested function, which pickle cannot save: make a new DDPState")


class _Run(NamedTuple):
    in_buffer: int
    in_message: int
    length: int


@dataclass(frozen=True)
class Message:
    """Some of a buffer's tensors. The last dimension of a buffer is flat, and those before it count the ranks."""

    is_exact: bool
    is_whole: bool  # Whether it is the buffer as it stands, so that nothing needs copying.
    length: int
    runs: tuple[_Run, ...]

    def pack(self, buffer: torch.Tensor) -> torch.Tensor:
        if self.is_whole:
            return buffer
        message = buffer.new_zeros(*buffer.shape[:-1], self.length)
        torch._foreach_copy_(*self._parts(message, buffer))
        return message

    def room_for(self, buffer: torch.Tensor) -> torch.Tensor:
        """Where to receive what `unpack` will put into `buffer`."""
        return buffer if self.is_whole else buffer.new_empty(*buffer.shape[:-1], self.length)

    def unpack(self, message: torch.Tensor, buffer: torch.Tensor) -> None:
        if not self.is_whole:
            sources, targets = self._parts(message, buffer)
            torch._foreach_copy_(targets, sources)

    def _parts(self, message: torch.Tensor, buffer: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return (
            [message.narrow(-1, run.in_message, run.length) for run in self.runs],
            [buffer.narrow(-1, run.in_buffer, run.length) for run in self.runs],
        )


def split_buffer(lengths: Iterable[int], are_exempt: Iterable[bool], alignment: int = 1) -> list[Message]:
    """The quantized message, then the exact one, without any that is empty.

    Each quantized tensor starts at a multiple of `alignment`. With the group size, no two tensors share a scale.
    """
    runs: dict[bool, list[_Run]] = {False: [], True: []}
    ends, position = {False: 0, True: 0}, 0
    for length, is_exact in zip(lengths, are_exempt, strict=True):
        if not length:
            continue
        own, end = runs[is_exact], ends[is_exact]
        start = end if is_exact else cdiv(end, alignment) * alignment
        if own and start == end and own[-1].in_buffer + own[-1].length == position:
            own[-1] = own[-1]._replace(length=own[-1].length + length)
        else:
            own.append(_Run(position, start, length))
        ends[is_exact], position = start + length, position + length
    return [
        Message(is_exact, own == [(0, 0, position)], ends[is_exact], tuple(own))
        for is_exact, own in runs.items()
        if own
    ]
