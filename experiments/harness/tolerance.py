"""Compares a result with its reference, or if it has none, with the error that its codec makes on the same values."""

import contextvars
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...configs.codec import Codec, has_context
from ...configs.comm import CommConfig
from ...kernels.launch.catalog import gather_config_of, largest_group_of
from ...kernels.launch.packed import dequantize, quantize
from ...kernels.reference import reference_all_gather

_WINDOW = 256  # Enough values for a steady error norm, and few enough that one wrong value stands out.


class WrongResultError(RuntimeError):
    """An all-reduce gave another result than it should, so its speed means nothing."""


def codec_is_exact(config: CommConfig) -> bool:
    """Whether the codecs of both phases have references. The built-in ones do."""
    return all(each.has_reference for each in (config.codec, config.gather_codec) if isinstance(each, Codec))


def uses_context(config: CommConfig) -> bool:
    return any(has_context(each) for each in (config.codec, config.gather_codec) if isinstance(each, Codec))


def exact_sum(inputs: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    total = functools.reduce(torch.add, (x.double() for x in inputs))
    return total / len(inputs) if op == "avg" else total


def rmsnorm(x: torch.Tensor) -> torch.Tensor:
    """In fp64, without weights, and with the fused kernel's default epsilon."""
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], eps=1e-6)


def rmsnorm_tolerance(expected: torch.Tensor) -> torch.Tensor:
    """What the order of the fused RMSNorm's one sum can change."""
    limits = torch.finfo(expected.dtype)
    return max(limits.eps, 2.0**-19) * expected.abs().clamp(min=limits.tiny).double()


def describe_difference(
    found: torch.Tensor, expected: torch.Tensor, tolerance: torch.Tensor | float | None = None
) -> str | None:
    """None if they agree. Without a tolerance the sign of zero counts. The payload of a NaN never does."""
    if found.shape != expected.shape:
        return f"its shape is {tuple(found.shape)}, not {tuple(expected.shape)}"
    same = found == expected
    if tolerance is None:
        same &= found.signbit() == expected.signbit()
    elif not same.all():
        same |= (found.double() - expected).abs().nan_to_num(math.inf, math.inf) <= tolerance
    if not len(wrong := (~(same | (found.isnan() & expected.isnan()))).flatten().nonzero()):
        return None
    first = int(wrong[0])
    values = [each.flatten()[first].item() for each in (found, expected)]
    return f"{len(wrong)} elements differ; element {first} is {values[0]}, not {values[1]}"


def describe_excess(found: torch.Tensor, inputs: Sequence[torch.Tensor], op: str, config: CommConfig) -> str | None:
    """None if `found` is as close to the inputs' exact sum as quantizing explains.

    A correct algorithm quantizes each input and each partial sum about once, so every window of values may be 2(W+1)
    times as far from the sum as one round trip through either phase's codec moves an input or the sum.
    """
    if not found.numel():
        return None
    limits, window = torch.finfo(found.dtype), max(_WINDOW, largest_group_of(config))
    inputs = [x.flatten() for x in inputs]
    # Where a partial sum may overflow, or an input is not finite, any result is right.
    largest = min(limits.max / 2, torch.finfo(torch.float32).max / window)
    counts = _windows(exact_sum([x.abs() for x in inputs], "sum"), window).amax(1) < largest
    noise = torch.zeros_like(counts, dtype=torch.float64)
    phases = dict.fromkeys([replace(config, gather_codec=None), gather_config_of(config)])
    for x, phase in itertools.product([*inputs, exact_sum(inputs, "sum").to(found.dtype)], phases):
        values, decoded = (_windows(each, window).where(counts[:, None], 0) for each in (x, _round_trip(x, phase)))
        errors, norms = (decoded - values).norm(dim=1), values.norm(dim=1)
        # A window may be lucky, so it also gets the average relative error, and a rounding to the dtype.
        relative = (errors.norm() / norms.norm()).nan_to_num(0).clamp(min=limits.eps / 2)
        noise = noise.maximum(errors).maximum(relative * (norms + limits.smallest_normal * window**0.5))
    allowed = 2 * (len(inputs) + 1) * noise / (len(inputs) if op == "avg" else 1)
    distance = _windows(found.flatten() - exact_sum(inputs, op), window).norm(dim=1)
    if not (wrong := (counts & ~(distance <= allowed)).nonzero()).numel():
        return None
    first = int(wrong[0])
    return (
        f"a window of {min(window, found.numel())} values is {distance[first]:.3g} away from the exact result, "
        f"and the codec's own error explains at most {allowed[first]:.3g}"
    )


def _round_trip(x: torch.Tensor, config: CommConfig) -> torch.Tensor:
    if codec_is_exact(config):
        return reference_all_gather([x, x], config)[: len(x)]
    # In a new context these kernels run natively, even under the checker or the emulator.
    return contextvars.Context().run(lambda: dequantize(quantize(x, config)))


def _windows(x: torch.Tensor, window: int) -> torch.Tensor:
    """[windows, values], in fp64. The last one overlaps its neighbour, so that it is as long as the others."""
    x = x.double()
    return torch.cat([x.unfold(0, window, window), x[None, -window:]]) if len(x) > window else x[None]
