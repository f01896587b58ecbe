"""Makes one copy of a model compute as tensor-parallel ranks would: partial sums, then an all-reduce."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

# The layers that tensor parallelism splits by input feature, as Hugging Face's models name them.
_ROW_PARALLEL = ("o_proj", "down_proj", "c_proj", "out_proj", "dense", "dense_4h_to_h", "fc2", "fc_out")
Reduce = Callable[[int, Sequence[torch.Tensor]], torch.Tensor]  # Of a layer's number and each rank's partial sum.


def row_parallel_layers(model: torch.nn.Module, ranks: int) -> list[torch.nn.Module]:
    layers = {name: layer for name, layer in model.named_modules() if name.rpartition(".")[2] in _ROW_PARALLEL}
    if not layers:
        raise ValueError(f"the model has no layer named {', '.join(_ROW_PARALLEL)}, so there is nothing to split")
    for name, layer in layers.items():
        if len(_weight(layer)) % ranks:
            raise ValueError(f"{name} has {len(_weight(layer))} inputs, which {ranks} ranks cannot share equally")
    return list(layers.values())


@contextmanager
def split_over_ranks(model: torch.nn.Module, ranks: int, reduce: Reduce) -> Iterator[None]:
    def forward(number: int, layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        slices = zip(x.chunk(ranks, dim=-1), _weight(layer).chunk(ranks), strict=True)
        total = reduce(number, [part @ weight for part, weight in slices])
        return total if layer.bias is None else total + layer.get_parameter("bias")

    layers = row_parallel_layers(model, ranks)
    try:
        for number, layer in enumerate(layers):
            layer.forward = functools.partial(forward, number, layer)
        yield
    finally:
        for layer in layers:
            del layer.forward


def _weight(layer: torch.nn.Module) -> torch.Tensor:
    """As [inputs, outputs], which is how GPT-2's Conv1D stores it."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, torch.nn.Linear) else weight
