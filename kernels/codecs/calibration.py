"""Chooses channel scales from samples of the sums that will be reduced."""

from collections.abc import Iterable

import torch

from ..context import MOST_CHANNELS
from ..launch.channel_tables import LARGEST_EXPONENT

# Dividing by the whole RMS would give each channel the same relative error, and so the large ones a large error.
_POWER = 0.6
_SMALLEST_EXPONENT = -4  # A channel that the samples leave silent must not become an outlier when it wakes.


class ChannelStatistics:
    """Each channel's share of a token's squares, summed over the tokens.

    A group has a scale of its own, so a token's size does not matter, and a few huge tokens must not outvote the rest.
    """

    def __init__(self, skip_tokens: int = 0) -> None:
        if not isinstance(skip_tokens, int) or skip_tokens < 0:
            raise ValueError(f"skip_tokens must be an integer, zero or more, not {skip_tokens!r}")
        self._skip_tokens, self._tokens = skip_tokens, 0
        self._squares: torch.Tensor | None = None

    @property
    def has_samples(self) -> bool:
        return self._tokens > 0

    def add(self, sample: torch.Tensor) -> None:
        if not isinstance(sample, torch.Tensor) or not sample.is_floating_point():
            raise TypeError(
                f"a sample must be a tensor of floats, not {getattr(sample, 'dtype', type(sample).__name__)}"
            )
        if sample.dim() < 2 or not 0 < sample.shape[-1] <= MOST_CHANNELS:
            raise ValueError(
                f"a sample must be [..., tokens, 1 to {MOST_CHANNELS} channels], not {tuple(sample.shape)}"
            )
        if self._squares is not None and len(self._squares) != sample.shape[-1]:
            raise ValueError(f"one sample has {len(self._squares)} channels, and another {sample.shape[-1]}")
        tokens = sample.detach()[..., self._skip_tokens :, :].flatten(0, -2)
        norms = torch.linalg.vector_norm(tokens, dim=1, keepdim=True, dtype=torch.float64)
        tokens = tokens / torch.where(norms > 0, norms, torch.inf)  # A NaN stays in its own channel.
        squares = torch.linalg.vector_norm(tokens, dim=0).square().cpu()
        self._squares = squares if self._squares is None else self._squares + squares
        self._tokens += len(tokens)

    def scales(self) -> torch.Tensor:
        if self._squares is None or not self._tokens:
            raise ValueError(
                f"the samples have no tokens after the first {self._skip_tokens} of their second to last dimension"
            )
        if not self._squares.isfinite().all():
            raise ValueError(f"channel {int((~self._squares.isfinite()).nonzero()[0])} of the samples is not finite")
        exponents, is_active = self._squares.log2() * (_POWER / 2), self._squares > 0
        # The typical channel keeps its size, so the scales do not depend on the samples' unit or number.
        exponents = torch.where(is_active, exponents - exponents[is_active].median(), 0.0)
        return exponents.round().clamp(_SMALLEST_EXPONENT, LARGEST_EXPONENT).exp2().float()


def channel_scales(samples: torch.Tensor | Iterable[torch.Tensor], *, skip_tokens: int = 0) -> torch.Tensor:
    """One power of two for each channel, as an fp32 vector on the CPU. It involves no peer.

    Args:
        samples: Exact sums, as one or more tensors of shape [..., tokens, channels].
        skip_tokens: How many to leave out at the start of each sequence, such as padding.
    """
    statistics = ChannelStatistics(skip_tokens)
    for sample in [samples] if isinstance(samples, torch.Tensor) else samples:
        statistics.add(sample)
    return statistics.scales()
