"""A rank's part of the activations is a `Part`, which checks every op that takes it, at every call.

So code that no trial run reached is right or raises, and a random op on a part draws this rank's own numbers. The mark
travels with the tensor: whole activations pay nothing, and a recomputation is treated as the first run was.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ...integrations.accumulation import is_in_backward
from ..randomness import hooks_depth, own_random_numbers, require_repeatable
from .part_length import refuse_lengths_in_formulas, require_whole_slices, with_part_lengths
from .split_rules import (
    ATTENTION,
    MATMULS,
    PARTIAL,
    MixingError,
    Place,
    Places,
    UnknownOpError,
    is_pointwise,
    places_after,
    require_linear,
)

_METADATA = """dtype device ndim dim ndimension requires_grad requires_grad_ grad_fn grad is_cuda is_cpu is_meta is_leaf
    is_sparse is_nested layout stride is_contiguous is_floating_point is_complex element_size _version __set__"""
_UNCHECKED = {*_METADATA.split(), "__hash__", "untyped_storage", "record_stream", "is_pinned"}
_READS_VALUES = {"tolist", "numpy", "__array__", "item", "__bool__", "__float__", "__int__", "__index__", "equal"}
_GIVES_MEMORY = {"data_ptr", "__dlpack__", "__cuda_array_interface__"}
_INDEXING = ("__getitem__", "__setitem__")
_RANDOM = {"dropout": "p", ATTENTION: "dropout_p"}
_DRAWS = ("rand", "bernoulli", "normal", "uniform", "exponential", "rrelu", "native_dropout")
# These have rules of their own. Any other function is followed through the ATen ops that it runs, which is slower.
_SIGNATURES = {
    "linear": ("input",),
    "transpose": ("self", "dim0", "dim1"),
    "dropout": ("input", "p", "training"),
    ATTENTION: ("query", "key", "value", "attn_mask", "dropout_p"),
}
_REMEDIES = {
    "tp": "Give parallelize example_inputs that reach this code, or name only the column-wise layer of this pair, and "
    "no sequence_parallel norms for this block. The engine then gathers the activations",
    "cp": "Under context parallelism, only the attention function may mix tokens",
}


class Guard:
    """Watches the parts that one axis of the mesh makes, which is "tp" or "cp".

    Attributes:
        is_open: Whether a call is making parts. Those that it leaves behind are watched only if they need a gradient.
        outermost: The name of the module whose call will close it.
        has_lost_track: Whether a kernel from outside PyTorch has taken a part, so that some parts may be unmarked.
    """

    def __init__(self, axis: str) -> None:
        self.axis = axis
        self.mesh: DeviceMesh | None = None
        self.is_open = self.has_lost_track = False
        self.outermost: str | None = None
        self.hooks_depth = 0

    @property
    def coordinate(self) -> tuple[str, int]:
        return self.axis, self.mesh.get_local_rank() if self.mesh else 0

    @property
    def is_strict(self) -> bool:
        return self.is_open or is_in_backward()

    def note(self, x: torch.Tensor) -> None:
        """Is told of every new part."""

    def note_gradient_hook(self) -> None:
        """Is told that the model's code takes the gradient of a part."""

    def error(self, fault: object) -> Exception:
        kind = "tensor" if self.axis == "tp" else "context"
        return MixingError(
            f"this code would be wrong on activations that {kind} parallelism has split among the ranks: {fault}. "
            f"{_REMEDIES[self.axis]}. If you know that the code is right, pass guard=False to parallelize"
        )


Splits = dict[Guard, Places]


class Part(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(plain(self), memo)


def splits_of(x: Any) -> Splits:
    return getattr(x, "_splits", {})


def plain(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, Part):
        return x
    with torch._C.DisableTorchFunctionSubclass():
        _watch_custom_backward(x)
        return x.as_subclass(torch.Tensor)


def marked(x: Any, splits: Splits) -> torch.Tensor:
    """Marks `x` itself as split in just these ways, and opens their guards. FSDP would lose its hook on an alias."""
    for guard in splits:
        guard.is_open, guard.hooks_depth = guard.is_open or not is_in_backward(), hooks_depth()
    if isinstance(x, Part):
        x.__class__, x._splits = torch.Tensor, {}  # type: ignore[assignment, attr-defined]
    return _mark(x, splits)


def split_along(guard: Guard, dim: int, x: torch.Tensor) -> torch.Tensor:
    return marked(x, splits_of(x) | {guard: frozenset({Place(dim % x.dim())})})


def with_summed_gradient(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """For a whole tensor that meets a part, and so gets only a part of its gradient."""

    def summed(grad: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := grad.clone(memory_format=torch.contiguous_format), group=mesh.get_group())
        return total

    if (view := x.view_as(x)).requires_grad:
        view.register_hook(summed)
    return view


def flattened(*values: Any) -> list[Any]:
    """An op's arguments or results nest only once. A pytree walk is much slower."""
    return [each for value in values for each in (value if isinstance(value, (list, tuple)) else (value,))]


def operands(*values: Any) -> list[torch.Tensor]:
    return [each for each in flattened(*values) if isinstance(each, torch.Tensor)]


def _mark(x: Any, splits: Splits) -> Any:
    if splits and type(x) in (torch.Tensor, Part):
        x.__class__, x._splits = Part, splits
        for guard in splits:
            guard.note(x)
    return x


@torch.compiler.disable(reason="thinreduce checks split activations op by op, unless parallelize has guard=False")
def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    if name == "backward" or func is torch.autograd.grad:
        # What the pass recomputes must be seen, so the call may not run with this class switched off.
        with torch.enable_grad():
            if func is torch.autograd.grad:
                args = (args[0], tree_map_only(Part, get_gradient_edge, args[1]))
            args, kwargs = tree_map_only(Part, plain, (args, kwargs))
        return func(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        if name in _UNCHECKED:
            return func(*args, **kwargs)
        tensors = operands(*args, *kwargs.values())
        guards = {guard: None for x in tensors for guard in splits_of(x) if guard.is_strict or _trains(guard, x)}
        if not guards:
            return func(*args, **kwargs)
        if name in ("shape", "size", "numel"):
            places = {guard: each for guard, each in splits_of(args[0]).items() if guard.is_strict}
            lengths = with_part_lengths(args[0].shape, places)
            if name == "numel":
                return math.prod(lengths)
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return lengths if dim is None else lengths[dim]
        if name == "register_hook":
            for guard in guards:
                guard.note_gradient_hook()
            return func(args[0], functools.partial(_on_marked_gradient, splits_of(args[0]), *args[1:], **kwargs))
        return _Op(name, guards).run(func, args, kwargs, tensors)


def _trains(guard: Guard, x: torch.Tensor) -> bool:
    """A loss on a part is wrong under tensor parallelism. Under context parallelism, the ranks' losses are averaged."""
    return guard.axis == "tp" and x.requires_grad and torch.is_grad_enabled()


def _on_marked_gradient(splits: Splits, hook: Callable[..., Any], grad: Any) -> Any:
    result = hook(grad if grad is None else _mark(grad.as_subclass(Part), splits))
    return result if result is None else plain(result)


def _watch_custom_backward(x: torch.Tensor) -> None:
    """A custom function's backward pass is the model's code too, so it is given parts."""
    node: Any = x.grad_fn
    if (
        isinstance(node, BackwardCFunction)
        and not _is_ours(node)
        and (key := ("part", x.output_nr)) not in node.metadata
    ):
        node.metadata[key], splits, at = True, splits_of(x), x.output_nr

        def mark(grads: tuple[Any, ...]) -> tuple[Any, ...]:
            own = grads[at] if grads[at] is None else _mark(grads[at].as_subclass(Part), splits)
            return (*grads[:at], own, *grads[at + 1 :])

        node.register_prehook(mark)
        node.register_hook(lambda grads, _: tuple(map(plain, grads)))
        type(node).apply = _checked_backward  # type: ignore[method-assign]


def _checked_backward(ctx: Any, *grads: Any) -> Any:
    """Autograd sums the gradient of a broadcast input where the guard cannot see it, so that is done here."""
    given = BackwardCFunction.apply(ctx, *grads)
    results = list(given) if isinstance(given, tuple) else [given]
    needed = [at for at, needs in enumerate(ctx.needs_input_grad[: len(results)]) if needs]
    for at, (node, index) in zip(needed, (edge for edge in ctx.next_functions if edge[0]), strict=False):
        if isinstance(results[at], Part) and results[at].shape != (shape := tuple(node._input_metadata[index].shape)):
            results[at] = results[at].sum_to_size(shape)
    return tuple(results)


def remember_saved_marks(ctx: Any, tensors: Iterable[Any]) -> None:
    """A custom function's saved results come back as plain tensors, and under saved-tensor hooks its inputs do too."""
    if isinstance(ctx, BackwardCFunction) and any(splits := list(map(splits_of, tensors))) and not _is_ours(ctx):
        ctx._saved_splits = splits  # type: ignore[attr-defined]
        type(ctx).saved_tensors = property(_saved_with_marks)  # type: ignore[assignment]


def _saved_with_marks(ctx: Any) -> tuple[Any, ...]:
    saved = vars(torch._C._FunctionBase)["saved_tensors"].__get__(ctx)
    return tuple(map(_mark, saved, ctx._saved_splits)) if hasattr(ctx, "_saved_splits") else saved


def _is_ours(node: Any) -> bool:
    return node._forward_cls.__module__.startswith(("thinreduce.parallel.", "torch.distributed.", "torch._functorch."))


class _Op:
    """One call of a PyTorch function that takes parts."""

    def __init__(self, name: str, guards: Iterable[Guard]) -> None:
        self._name, self._guards = name, list(guards)
        self._faults: dict[Guard, object] = {}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        name = self._name
        for x in tensors:
            if isinstance(x, Part):
                _watch_custom_backward(x)
        refuse_lengths_in_formulas(name, args)
        for guard in self._guards:
            if name in _READS_VALUES:
                self._faults[guard] = f"{name} reads a part into Python"
            elif name in _GIVES_MEMORY:
                self._cannot_follow(guard, f"{name} gives a part to a kernel from outside PyTorch")
            elif name == "TorchScript" and guard.axis == "tp":  # A script's own parameters would miss their sum.
                self._faults[guard] = "TorchScript takes a part"
            elif name == "__len__" and guard.axis == "tp" and any(each.dim == 0 for each in splits_of(args[0])[guard]):
                self._faults[guard] = "len reads the length of the split dimension"
            elif name in _INDEXING and guard in splits_of(args[0]):
                try:
                    require_whole_slices(args[0].dim(), splits_of(args[0])[guard], args[1])
                except MixingError as error:
                    self._faults[guard] = error
            if guard.axis == "tp" and guard.mesh and torch.is_grad_enabled():
                if any(x.requires_grad and guard not in splits_of(x) for x in tensors):
                    args, kwargs = self._with_summed_gradients(guard, guard.mesh, args, kwargs)
                    tensors = operands(*args, *kwargs.values())

        if (arguments := self._arguments(func, args, kwargs)) is None:
            with _Follower(self, tensors) as follower:
                result = func(*args, **kwargs)
            written = operands(args[0], getattr(args[0], "_base", None)) if follower.written and args else []
            marks = [(x, follower.splits_of(x)) for x in (*operands(result), *written)]
        else:
            given = [(x, splits_of(x)) for x in tensors[: 1 if name in ("to", "type_as") else None]]
            is_random = name in _RANDOM and arguments.get(_RANDOM[name]) and arguments.get("training", True)
            with self.randomness(given) if is_random else nullcontext():
                result = func(*args, **kwargs)
            marks = [(x, self.splits_after(name, arguments, given, x)) for x in operands(result)]

        trains = any(x.requires_grad for x, _ in marks)
        for guard, fault in self._faults.items():
            if guard.is_strict or trains:
                raise guard.error(fault)
        for x, splits in marks:
            _mark(x, {guard: places for guard, places in splits.items() if guard.is_strict or x.requires_grad})
        return result

    def _arguments(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """By name, if the function has a rule of its own."""
        name = self._name
        if name in ("view", "reshape") and len(args) > 1 and not isinstance(args[1], torch.dtype):
            return {"size": args[1] if isinstance(args[1], list | tuple) else args[1:]}
        if name == "unflatten" and len(args) == 3:
            at = args[1] % args[0].dim()
            return {"size": (*args[0].shape[:at], *args[2], *args[0].shape[at + 1 :])}
        if name in _SIGNATURES:
            return dict(zip(_SIGNATURES[name], args, strict=False)) | kwargs
        is_simple = is_pointwise(name) and not (name.startswith(_DRAWS) or "out" in kwargs or name.endswith("_"))
        return {} if is_simple and (name != "where" or len(args) == 3) else None

    def _with_summed_gradients(self, guard: Guard, mesh: DeviceMesh, args: Any, kwargs: Any) -> tuple[Any, Any]:
        def summed(x: torch.Tensor) -> torch.Tensor:
            if guard in splits_of(x) or not x.requires_grad:
                return x
            return _mark(with_summed_gradient(x, mesh), splits_of(x))

        name = self._name
        if name in ("to", "type_as", "view_as", "expand_as", "reshape_as") and guard in splits_of(args[0]):
            return args, kwargs
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        if writes and args[0].requires_grad and guard not in splits_of(args[0]):
            self._faults[guard] = f"{name} writes a part into a whole tensor that needs a gradient"
        return tree_map_only(torch.Tensor, summed, (args, kwargs))

    def randomness(self, given: list[tuple[torch.Tensor, Splits]]) -> Any:
        guards = [guard for guard in self._guards if any(guard in splits for _, splits in given)]
        for guard in guards:
            require_repeatable(guard.hooks_depth)
        return own_random_numbers(given[0][0].device, [guard.coordinate for guard in guards])

    def splits_after(
        self, name: str, arguments: dict[str, Any], given: list[tuple[torch.Tensor, Splits]], result: torch.Tensor
    ) -> Splits:
        found = {}
        if name == "slice":
            arguments = arguments | {"has_checked_bounds": self._name in _INDEXING}
        for guard in self._guards:
            own = [(x, splits.get(guard)) for x, splits in given if guard in splits or not guard.has_lost_track]
            is_partial = any(places == PARTIAL for _, places in own)
            try:
                if is_partial:
                    require_linear(name, own, not result.dim() or name in ("stack", "unsqueeze") or is_in_backward())
                    found[guard] = PARTIAL
                elif any(places for _, places in own) and (places := places_after(name, arguments, own, result)):
                    found[guard] = places
            except UnknownOpError as fault:
                self._cannot_follow(guard, fault)
            except MixingError as fault:
                if guard.axis == "cp" and not is_partial and _is_averaged(name, result):
                    found[guard] = PARTIAL
                elif not (guard.mesh and _passes_check(name, result)):
                    self._faults.setdefault(guard, f"{fault}, in {self._name}" if name != self._name else fault)
        return found

    def _cannot_follow(self, guard: Guard, fault: object) -> None:
        """Context parallelism splits every activation, so it must take custom norms and the like on trust."""
        if guard.axis == "cp" and not hasattr(torch.ops.aten, self._name):
            guard.has_lost_track = True
        else:
            self._faults.setdefault(guard, fault)


def _is_averaged(name: str, result: torch.Tensor) -> bool:
    """Whether this reduction over the tokens can be a term of the loss, or of a parameter's gradient."""
    return (name == "mean" and not result.dim()) or (is_in_backward() and (name == "sum" or name in MATMULS))


def _passes_check(name: str, result: torch.Tensor) -> bool:
    """A false `any` or a true `all` is the whole tensor's answer too, unless another rank raises."""
    return (name == "any" and not result.any()) or (name == "all" and bool(result.all()))


class _Follower(TorchDispatchMode):
    """Applies the rules to each ATen op of one function. Tensors are known by their memory, which autograd keeps."""

    def __init__(self, op: _Op, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._op, self._splits = op, {_memory(x): splits_of(x) for x in tensors if isinstance(x, Part)}
        self.written: list[tuple[torch.Tensor, Splits]] = []

    def splits_of(self, x: torch.Tensor) -> Splits:
        if found := self._splits.get(_memory(x)):
            return found
        for view, splits in self.written:  # A buffer that is filled through a view.
            if _memory(view)[0] == _memory(x)[0]:
                return {guard: _in_base(view, places, x) for guard, places in splits.items()} | splits_of(x)
        return {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, names, defaults, is_composite = _schema(func)
        if is_composite:  # Only in inference mode do these come here whole.
            with self:
                return func.decompose(*args, **kwargs)
        given = [(x, self._splits.get(_memory(x), {})) for x in operands(*args, *kwargs.values())]
        takes_parts = any(splits for _, splits in given) and func.namespace not in ("c10d", "_c10d_functional")
        if torch.Tag.inplace_view in func.tags:
            given = [(x.detach(), splits) for x, splits in given]  # Keeps the shape that it had.
        is_random = takes_parts and torch.Tag.nondeterministic_seeded in func.tags
        with self._op.randomness(given) if is_random else nullcontext():
            result = func(*args, **kwargs)

        results, splits = operands(result), {}
        if takes_parts:
            arguments = defaults | dict(zip(names, args, strict=False)) | kwargs
            inputs = [each for each in given if each[0] is not kwargs.get("out")]
            # An op that returns a number reduces to a scalar.
            splits = self._op.splits_after(name, arguments, inputs, results[0] if results else torch.empty(()))
            if results and func._schema.is_mutable:
                self.written.append((results[0], splits))
        for x in results:
            self._splits[_memory(x)] = splits if x.dim() == results[0].dim() else {}
        return result


def _memory(x: torch.Tensor) -> tuple[Any, ...]:
    if x.layout is not torch.strided:
        return (id(x),)
    return x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride()


def _in_base(view: torch.Tensor, places: Places, base: torch.Tensor) -> Places:
    return frozenset(
        Place(dim, outer)
        for own, outer in places
        for dim in range(base.dim())
        if (base.shape[dim], base.stride(dim)) == (view.shape[own], view.stride(own))
    )


@functools.cache
def _schema(func: Any) -> tuple[str, list[str], dict[str, Any], bool]:
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    return (
        name if name.endswith("__") else name.removesuffix("_"),
        [each.name for each in arguments],
        {each.name: each.default_value for each in arguments},
        func.namespace == "aten" and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )
