"""A copy of a model that runs its code but not its weights, so it is cheap at any size, and on the meta device too."""

import copy
import dataclasses
import gc
import inspect
import itertools
import types
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ....configs.units import cdiv
from ..hooks import substitute_parameters

_POOL_SIZE = 1 << 20
_WEIGHT_SCALE = 0.05
_MATMUL_RANK = 8
_FEWEST_TOKENS = 6
_NEVER_COPIED = (type, types.FunctionType, types.BuiltinFunctionType, str, int, float, types.NoneType)


class Call(NamedTuple):
    """Of one module, which may be the whole model."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_training: bool
    has_sequence: bool = True  # False for a guess that cannot be right if dim 1 is the sequence.


class Use(NamedTuple):
    owner: str  # The name of the module that holds the parameter.
    is_by_owner: bool  # Or else by code outside that module's call.


class StandIn:
    """Guessed inputs have a short sequence, which can be `shared_by` that many ranks.

    Attributes:
        modules: Those of the latest copy, by their names in the model.
        uses: By the `id` of each tensor that stands for a parameter in that copy.
    """

    def __init__(self, model: nn.Module, device: torch.device, shared_by: int) -> None:
        self.device, self._tokens = device, shared_by * max(2, cdiv(_FEWEST_TOKENS, shared_by))
        self._originals = dict(model.named_modules())
        self.modules: dict[str, Any] = {}
        self.uses: dict[int, Use] = {}
        with self._isolated():
            self._pool = torch.randn(_POOL_SIZE, dtype=torch.float32) * _WEIGHT_SCALE
            self._fillers = {
                id(each): self._filler(each) for each in itertools.chain(model.parameters(), model.buffers())
            }
            for each in _uncopyable_in(model):
                self._fillers.setdefault(id(each), self._filler(each) if torch.is_tensor(each) else each)

    def renew(self, name: str) -> None:
        """Copies this module anew. Every run needs that, or it would find what an earlier one has cached."""
        original = self._originals[name]
        with self._isolated():
            buffers = {id(each): self._fillers[id(each)].clone() for each in original.buffers()}
            self.modules = dict(copy.deepcopy(original, self._fillers | buffers).named_modules(prefix=name))
            self.uses = {}
            for inner, module in self.modules.items():
                self._simplify(module)
                self._tell_uses_apart(inner, module)

    def run(self, call: Call) -> list[torch.Tensor]:
        """The tensors that the call returns. Every run draws the same random numbers."""
        module = self.modules[call.name]
        with (
            self._isolated(),
            torch.compiler.set_stance("force_eager"),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing),  # No backward pass.
            _CheapAndRepeatable(self._pool),
        ):
            module.train(call.is_training)
            args, kwargs = tree_map_only(torch.Tensor, self._as_input, (call.args, call.kwargs))
            return _tensors_in(module(*args, **kwargs))

    def calls_with(self, inputs: Any) -> list[Call]:
        """`inputs` are the model's argument, a tuple or list of arguments, or a mapping of keywords."""
        if isinstance(inputs, Mapping):
            return _in_both_modes("", (), dict(inputs))
        return _in_both_modes("", tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

    def guessed_calls(self, name: str) -> list[Call]:
        """From the first layer. Which of them the module takes shows only when they run."""
        module = self._originals[name]
        first = next((each for each in module.modules() if isinstance(each, nn.Linear | nn.Embedding)), None)
        with self._isolated():
            tokens = torch.arange(2 * self._tokens).view(2, -1)
            if "input_ids" in (takes := inspect.signature(module.forward).parameters):
                named = {key: 3 + tokens % 5 for key in ("input_ids", "decoder_input_ids") if key in takes}
                padded = named | {"attention_mask": (tokens < tokens.max()).long()}
                return [*_in_both_modes(name, (), named), Call(name, (), padded, False)]
            if isinstance(first, nn.Embedding):
                return _in_both_modes(name, (tokens % first.num_embeddings,), {})
            if first is None:
                return []
            # Code such as `softmax(dim=1)` mixes the features for only one number of dimensions.
            shapes = [(2, self._tokens), (self._tokens,), (2, self._tokens, 3)]
            inputs = [torch.randn(*shape, first.in_features, dtype=torch.float32) for shape in shapes]
            return [Call(name, (x,), {}, is_training, x.dim() > 2) for x in inputs for is_training in (False, True)]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """From the caller's modes and random state."""
        with (
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            self.device,
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield

    def _filler(self, tensor: torch.Tensor) -> torch.Tensor:
        is_parameter, shape = isinstance(tensor, nn.Parameter), tensor.shape
        if not tensor.is_meta and not (is_parameter and tensor.is_floating_point()):
            values = self._as_input(tensor).detach()
        elif not tensor.is_floating_point():
            values = torch.ones(shape, dtype=tensor.dtype)
        elif tensor.dim() < 2:
            values = 0.5 + torch.rand(shape, dtype=torch.float32)
        elif tensor.numel() <= _POOL_SIZE:
            values = self._pool[: tensor.numel()].view(shape)
        else:
            values = self._pool.as_strided(shape, [1] * tensor.dim())
        return nn.Parameter(values, values.is_floating_point()) if is_parameter else values

    def _as_input(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x.detach().to(self.device, copy=True)
        return x.detach().to(self.device, torch.float32, copy=True).requires_grad_().clone()

    def _simplify(self, module: Any) -> None:
        """Chooses Hugging Face's implementations that run anywhere, in little memory, and show their whole graph."""
        settings: Any = getattr(module, "config", None)
        if hasattr(settings, "_attn_implementation_internal") and settings._attn_implementation != "sdpa":
            settings._attn_implementation_internal = "eager"
        if hasattr(settings, "_experts_implementation_internal"):
            settings._experts_implementation_internal = "eager"
        if getattr(module, "_use_kernels", None) is True:  # A change of mode would look for kernels on the Hub.
            module._use_kernels = False
        if getattr(module, "gradient_checkpointing", None) is True:
            module.gradient_checkpointing = False
        if isinstance(getattr(module, "chunk_size", None), int):  # A state-space layer pads its tokens to this.
            module.chunk_size = min(module.chunk_size, self._tokens)

    def _tell_uses_apart(self, name: str, module: nn.Module) -> None:
        own = {}
        for key, parameter in module.named_parameters(recurse=False):
            own[key] = nn.Parameter(parameter.detach(), parameter.requires_grad)
            self.uses |= {id(parameter): Use(name, False), id(own[key]): Use(name, True)}
        if own:
            substitute_parameters(module, lambda _: own)


def _in_both_modes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call]:
    return [Call(name, args, kwargs, is_training) for is_training in (False, True)]


def _uncopyable_in(model: nn.Module) -> Iterator[Any]:
    """What `deepcopy` refuses, at any depth: a lock or an open file, which a copy can share, or a computed tensor."""
    seen: dict[int, Any] = {}
    pending: list[Any] = [model]
    while pending:
        if id(each := pending.pop()) in seen or isinstance(each, _NEVER_COPIED):
            continue
        seen[id(each)] = each
        if isinstance(each, torch.Tensor):
            if not each.is_leaf:
                yield each
            continue
        try:
            if not (isinstance(each, dict | set | nn.Module) or hasattr(type(each), "__deepcopy__")):
                each.__reduce_ex__(4)
        except Exception:
            yield each
        else:
            pending += gc.get_referents(each)


def _tensors_in(result: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += _tensors_in([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
    return found


class _CheapAndRepeatable(TorchFunctionMode):
    """Gives the weights a low rank, and turns dropout off, whose masks depend on the shape."""

    def __init__(self, pool: torch.Tensor) -> None:
        super().__init__()
        self._weights_at = pool.data_ptr()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        if func is F.linear and len(args) > 1 and args[1].dim() == 2 and self._is_weight(args[1]):
            x, weight, *bias = args
            rank, gain = min(_MATMUL_RANK, *weight.shape), _WEIGHT_SCALE**-2 * (_MATMUL_RANK * weight.shape[1]) ** -0.5
            return func(func(x.float(), weight[:rank]) * gain, weight[:, :rank], *bias, **kwargs)
        if func is F.embedding and self._is_weight(args[1]) and not args[1].is_contiguous():
            return args[1][args[0]]  # `F.embedding` would first copy the whole table.
        return func(*args, **kwargs)

    def _is_weight(self, x: torch.Tensor) -> bool:
        return x.untyped_storage().data_ptr() == self._weights_at
