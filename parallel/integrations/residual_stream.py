"""Measures whether a model adds its row-parallel sums, unchanged, to one residual stream.

Only then does it pay to carry one sum's rounding error into the next. The probe replaces each sum with known noise and
silences the other layers, once with each sign. The stream is a tensor that then moves by the sum of all that noise.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_TOLERANCE = 0.05  # Of the factor by which a sum arrives, which should be 1.
NO_STREAM = "the model does not add the outputs of all its row-parallel layers unchanged to one residual stream"


def sums_reach_the_stream(model: nn.Module, layers: Sequence[nn.Module], run: Callable[[], Any]) -> bool:
    """`run` makes one forward pass of `model`, and is called twice. It must reach all `layers`, and at least two."""
    return start_of_stream(model, {str(number): layer for number, layer in enumerate(layers)}, run) is not None


def start_of_stream(model: nn.Module, named: Mapping[str, nn.Module], run: Callable[[], Any]) -> str | None:
    """The name of the layer that runs first, or None unless all the sums reach the stream."""
    layers = list(named.values())
    plus, minus = (_probe(model, layers, run, sign) for sign in (1, -1))
    if len(plus.calls) < 2 or plus.calls != minus.calls or set(plus.calls) != set(layers) or len(plus.shapes) > 1:
        return None
    changes = [(a.float() - b.float()) / 2 for a, b in zip(plus.later, minus.later, strict=False)]
    if not changes:
        return None
    noise = functools.partial(_noise, like=changes[0])
    expected = sum(map(noise, range(len(plus.calls))))
    remainder = min((change - expected for change in changes), key=lambda x: float(x.norm().nan_to_num(torch.inf)))
    # A stream in 16 bits leaves a remainder too, but one that points along no sum's noise.
    for each in map(noise, range(len(plus.calls))):
        if not (remainder * each).sum().abs() < _TOLERANCE * each.square().sum():
            return None
    return list(named)[layers.index(plus.calls[0])]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For passes that only measure: they are not compiled, and leave the modules' modes and the RNG as they were."""
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with ExitStack() as undo, torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.random.fork_rng(gpus):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield


class _Probe(TorchFunctionMode):
    """Keeps every tensor of the sums' shape that is computed after the last sum."""

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._sign = sign
        self.calls: list[nn.Module] = []
        self.shapes: set[tuple[int, int]] = set()
        self.later: list[torch.Tensor] = []

    def replace_sum(self, layer: nn.Module, _: Any, output: Any) -> Any:
        output = tree_map_only(torch.Tensor, torch.zeros_like, output)
        total = _local(output[0] if isinstance(output, tuple) else output)
        total.copy_(self._sign * _noise(len(self.calls), total))
        self.calls.append(layer)
        self.shapes.add(_rows_and_width(total))
        self.later.clear()
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():  # The engine's guard would not let a shard be flattened.
            if isinstance(result, torch.Tensor) and result.is_floating_point() and result.layout is torch.strided:
                if _rows_and_width(local := _local(result)) in self.shapes:
                    self.later.append(local.detach().flatten().clone())
        return result


def _probe(model: nn.Module, layers: Sequence[nn.Module], run: Callable[[], Any], sign: int) -> _Probe:
    probe, summing = _Probe(sign), set(layers)
    with ExitStack() as hooks, evaluating(model):
        for module in model.modules():
            if module in summing:
                hooks.enter_context(module.register_forward_hook(probe.replace_sum))
            elif list(module.parameters(recurse=False)) and summing.isdisjoint(module.modules()):
                hooks.enter_context(module.register_forward_hook(_silence))
        with probe:
            run()
    return probe


def _silence(_: nn.Module, __: Any, output: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x) if x.is_floating_point() else x, output)


def _noise(number: int, like: torch.Tensor) -> torch.Tensor:
    """Its RMS is never 1, which a norm without weights would leave unchanged."""
    generator = torch.Generator(like.device).manual_seed(number)
    values = torch.randn(like.numel(), generator=generator, device=like.device, dtype=torch.float32)
    return values.view(like.shape) * (2 + number % 3)


def _rows_and_width(x: torch.Tensor) -> tuple[int, int]:
    """Some models flatten their tokens around some layers."""
    return x.shape[:-1].numel(), x.shape[-1:].numel()


def _local(x: Any) -> torch.Tensor:
    return getattr(x, "_local_tensor", x)
