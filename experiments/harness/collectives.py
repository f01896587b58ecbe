"""The one table of how each collective is called, and of what its result must be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...configs.algorithm import takes_shards
from ...configs.comm import CommConfig
from ...kernels.launch.catalog import algorithm_of, gather_config_of
from ...kernels.reference import (
    reference_all_gather,
    reference_all_reduce,
    reference_all_reduce_rmsnorm,
    reference_all_to_all,
    reference_permute,
    reference_reduce_scatter,
)
from ...parallel.communicator import Communicator, permute
from ...parallel.error_feedback import ErrorFeedback
from .tolerance import codec_is_exact, describe_difference, describe_excess, exact_sum, rmsnorm, rmsnorm_tolerance

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Call:
    """One rank's call of a collective. The `inputs` of its methods are every rank's `x`."""

    collective: str
    comm: Communicator
    x: torch.Tensor
    config: Any = None  # A `CommConfig`. `run` also takes None, for the communicator's.
    op: str = "sum"
    out: Any = None
    number: int = 0  # Of the communicator's earlier calls whose codecs have a context.
    shards: Sequence[slice] | None = None  # Those of an all-reduce's plan.
    rows: Sequence[Sequence[int]] | None = None  # What each rank sends to each in an all-to-all. None: equal parts.
    residual: Any = None
    weight: Any = None
    feedback: ErrorFeedback | None = None

    def run(self) -> Any:
        return COLLECTIVES[self.collective].run(self)

    @property
    def used_config(self) -> CommConfig:
        """Without the codec of a phase that this collective lacks."""
        return COLLECTIVES[self.collective].used_config(self.config)

    @property
    def is_exact(self) -> bool:
        """Whether it has a reference, or only a tolerance."""
        return COLLECTIVES[self.collective].is_exact(self.used_config, self.comm.world_size)

    def reference(self, inputs: Tensors) -> torch.Tensor:
        return COLLECTIVES[self.collective].reference(self, inputs)

    def terms(self, inputs: Tensors) -> list[Tensors]:
        return COLLECTIVES[self.collective].terms(self, inputs)

    def exact(self, inputs: Tensors) -> torch.Tensor:
        """The unquantized result, in fp64. For the fused RMSNorm it is the normalized rows."""
        total = torch.cat([exact_sum(terms, self.op) for terms in self.terms(inputs)])
        return total if self.weight is None else rmsnorm(total) * self.weight

    def describe_error(self, found: Any, inputs: Tensors, signed_zeros: bool = True) -> str | None:
        """None if `found` equals the reference, or where there is none, is within the codec's tolerance."""
        if self.weight is not None:
            normalized, found = found
            expected = (rmsnorm(found) * self.weight).to(found.dtype)
            if difference := describe_difference(normalized, expected, rmsnorm_tolerance(expected)):
                return f"is normalized with more error than the order of a sum explains: {difference}"
        if self.is_exact:
            difference = describe_difference(found, self.reference(inputs), None if signed_zeros else 0.0)
            return difference and f"differs from its reference: {difference}"
        parts = self.terms(inputs)
        for part, terms in zip(found.split([len(terms[0]) for terms in parts]), parts, strict=True):
            if excess := describe_excess(part, terms, self.op, self.used_config):
                return f"is outside its tolerance: {excess}"
        return None


class Collective(NamedTuple):
    run: Callable[[Call], Any]
    reference: Callable[[Call, Tensors], torch.Tensor]  # This rank's bits.
    # For each consecutive part of this rank's result, the tensors that it sums. The tolerance follows from them.
    terms: Callable[[Call, Tensors], list[Tensors]]
    used_config: Callable[[CommConfig], CommConfig] = lambda config: config
    is_exact: Callable[[CommConfig, int], bool] = lambda config, world_size: codec_is_exact(config)


def all_reduce_is_exact(config: CommConfig, world_size: int) -> bool:
    return codec_is_exact(config) and algorithm_of(config, world_size).reference is not None


def _rmsnorm_is_exact(config: CommConfig, world_size: int) -> bool:
    """Each of its programs cuts its own rows into shards, which a reference cannot follow."""
    return all_reduce_is_exact(config, world_size) and not takes_shards(algorithm_of(config, world_size).reference)


def _first_phase(config: CommConfig) -> CommConfig:
    return replace(config, gather_codec=None)


def _all_reduce(call: Call) -> torch.Tensor:
    return call.comm.all_reduce(call.x, call.op, call.out, call.config, feedback=call.feedback)


def _all_reduce_reference(call: Call, inputs: Tensors) -> torch.Tensor:
    expected = reference_all_reduce(inputs, call.config, call.op, shards=call.shards, call=call.number)
    if not isinstance(expected, torch.Tensor) or expected.shape != inputs[0].shape:
        raise ValueError(f"the reference of {call.config.algorithm} must return a tensor of the inputs' shape")
    return expected


def _all_to_all(call: Call) -> torch.Tensor:
    rank, rows = call.comm.rank, call.rows
    sizes = ([sent[rank] for sent in rows], rows[rank]) if rows else (None, None)
    return call.comm.all_to_all(call.x, *sizes, out=call.out, config=call.config)


def _all_to_all_reference(call: Call, inputs: Tensors) -> torch.Tensor:
    """From the parts that come to this rank alone, since no part depends on another."""
    rank, parts = call.comm.rank, _own_parts(call, inputs)
    alone = [[len(part) if peer == rank else 0 for peer in range(len(parts))] for part in parts]
    return reference_all_to_all(parts, call.config, alone, call=call.number)[rank]


def _own_parts(call: Call, inputs: Tensors) -> Tensors:
    """What each rank sends to this one, in a reduce-scatter or an all-to-all."""
    rows = call.rows or [[len(x) // len(inputs)] * len(inputs) for x in inputs]
    return [x.split(list(sent))[call.comm.rank] for x, sent in zip(inputs, rows, strict=True)]


def _next_ranks(call: Call) -> tuple[int, ...]:
    return (*range(1, call.comm.world_size), 0)


COLLECTIVES = {
    "all_reduce": Collective(
        run=_all_reduce,
        reference=_all_reduce_reference,
        terms=lambda call, inputs: [inputs],
        is_exact=all_reduce_is_exact,
    ),
    "reduce_scatter": Collective(
        run=lambda call: call.comm.reduce_scatter(call.x, call.op, call.out, call.config),
        reference=lambda call, inputs: reference_reduce_scatter(inputs, call.config, call.op, call=call.number)[
            call.comm.rank
        ],
        terms=lambda call, inputs: [_own_parts(call, inputs)],
        used_config=_first_phase,
    ),
    "all_gather": Collective(
        run=lambda call: call.comm.all_gather(call.x, call.out, call.config),
        reference=lambda call, inputs: reference_all_gather(inputs, call.config, call=call.number),
        terms=lambda call, inputs: [[x] for x in inputs],
        used_config=gather_config_of,
    ),
    "all_to_all": Collective(
        run=_all_to_all,
        reference=_all_to_all_reference,
        terms=lambda call, inputs: [[part] for part in _own_parts(call, inputs)],
        used_config=_first_phase,
    ),
    # Its reference and its terms are those of the new residual, from which the normalized rows follow.
    "all_reduce_rmsnorm": Collective(
        run=lambda call: call.comm.all_reduce_rmsnorm(call.x, call.residual, call.weight, config=call.config),
        reference=lambda call, inputs: reference_all_reduce_rmsnorm(
            inputs, call.residual, call.weight, config=call.config, call=call.number
        )[1],
        terms=lambda call, inputs: [[*inputs, call.residual] if call.residual.any() else inputs],
        is_exact=_rmsnorm_is_exact,
    ),
    "all_reduce_feedback": Collective(
        run=_all_reduce,
        reference=_all_reduce_reference,  # Of the first call, whose residuals are zero.
        terms=lambda call, inputs: [inputs],
        is_exact=all_reduce_is_exact,
    ),
    "ring_hop": Collective(
        run=lambda call: permute(call.comm, call.x, call.out, _next_ranks(call), call.config).wait(),
        reference=lambda call, inputs: reference_permute(inputs, _next_ranks(call), call.used_config, call.number)[
            call.comm.rank
        ],
        terms=lambda call, inputs: [[inputs[call.comm.rank - 1]]],
        used_config=_first_phase,
    ),
}
