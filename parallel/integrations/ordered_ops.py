"""Defines custom ops that `torch.compile` runs exactly once each, and in the program's order.

To a compiler, a plain custom op is a pure function, which it may drop, merge, move or run again. Each rank compiles its
own graph, so ranks would pair different collectives. An op with an ordered effect takes a token from the one before it,
which rules all of that out. The rest of this file covers the places where PyTorch's tokens fall short.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., Any])
# An op with the effect under True, and the same op without it under False.
OpPair = dict[bool, Any]
# Subgraphs whose names contain one of these become part of the graph around them.
_INLINED_SUBGRAPHS = ("autograd", "checkpoint")


def define_op(
    name: str, run: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor], backward: Callable[..., Any]
) -> OpPair:
    """`run`'s annotations are the schema. Only its first argument, a tensor, has a gradient.

    That is `backward(is_ordered, grad, shape, *others)`, where `others` has None in place of any tensor.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.shape, ctx.others = inputs[0].shape, [None if torch.is_tensor(each) else each for each in inputs[1:]]

    def gradients(is_ordered: bool, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return backward(is_ordered, grad, ctx.shape, *ctx.others), *[None] * len(ctx.others)

    pair = {}
    for is_ordered, suffix in ((True, ""), (False, "_unordered")):
        # Without the tag, tracing would really run an op whose input is a constant.
        tags = [torch.Tag.nondeterministic_seeded]
        op = pair[is_ordered] = torch.library.custom_op(f"thinreduce::{name}{suffix}", run, mutates_args=(), tags=tags)
        op.register_fake(fake)
        op.register_autograd(functools.partial(gradients, is_ordered), setup_context=remember)
    torch.fx.node.has_side_effect(pair[False]._opoverload)  # It is then at least not dropped from its own graph.
    pair[True].register_effect(EffectType.ORDERED)
    for mode in (FunctionalTensorMode, _CachingTorchDispatchMode):  # Which marks nodes depends on PyTorch's version.
        pair[True].register_torch_dispatch(mode, _trace)
    return pair


def _trace(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Compiled checkpointing and memory budgets must save the result, since a token cannot be used a second time."""
    if inductor := sys.modules.get("torch._inductor.lowering"):
        inductor.lowerings.setdefault(op, functools.partial(_lower, inductor, op))
    tracing = get_proxy_mode()
    if tracing is None:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    graph = tracing.tracer.graph
    before = len(graph.nodes)
    result = mode.__torch_dispatch__(op, types, args, kwargs)
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - before):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return result


def _lower(inductor: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor replaces tokens with dependencies, but files them under a name that its scheduler does not look up."""
    graph = inductor.V.graph
    before, previous = len(graph.operations), graph.effectful_ops.get(EffectType.ORDERED)
    result = inductor.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    if previous is not None:
        for operation in graph.operations[before:]:
            graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
    return result


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def can_be_ordered() -> bool:
    return not torch.compiler.is_dynamo_compiling() or _takes_tokens()


@constant_when_compiled
def _takes_tokens() -> bool:
    """Whether the graph that Dynamo is tracing does.

    Tokens cannot enter `torch.cond` and its like, and in a nested compile region they lose the gradient. A memory
    budget of zero recomputes everything, whatever the nodes ask for. Where DDP cuts the graph at its buckets, each
    part runs on fake tensors once it is compiled, and only Inductor's parts then need no real token.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._functorch import config

    output = InstructionTranslator.current_tx().output
    tracer, ddp_optimizer = output.current_tracer, getattr(output.compiler_fn, "__self__", None)
    compiler = getattr(ddp_optimizer, "backend_compile_fn", None)
    if compiler is not None and getattr(compiler, "_compiler_name", None) != "inductor":
        return False
    while tracer.parent and any(name in str(tracer.source_target) for name in _INLINED_SUBGRAPHS):
        tracer = tracer.parent
    return tracer.parent is None and config.activation_memory_budget > 0
