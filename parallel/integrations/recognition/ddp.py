"""DDP's gradients, through a communication hook that gives way to the program's own."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ....configs.meanings import GRADIENTS
from ...exactness import exact, never_traced
from ..accumulation import accumulating, is_in_backward
from ..backend.quantizer import quantizer_of
from ..ddp import average_bucket, average_exactly, layout_of_bucket

_Future = torch.futures.Future[torch.Tensor]
_OWN_HOOK = "the program has its own communication hook"
_ACCUMULATED = "DDP reduced them again before they were cleared. To quantize them, accumulate under no_sync()"


class _Hook:
    """A reducer takes one hook for life. A joined rank may never run a forward pass, so ours goes in at the start."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)  # The reducer holds the hook where the garbage collector cannot see it.
        self._own: Callable[[dist.GradBucket], _Future] | None = None
        self.count_of_ranks: Any = None  # Under `join`, the work that counts those that still have inputs.

    @property
    def group(self) -> dist.ProcessGroup:
        return self._ddp().process_group  # type: ignore[union-attr]

    def give_way(self, state: Any, hook: Callable[[Any, dist.GradBucket], _Future]) -> None:
        if self._own:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once.")
        self._own = functools.partial(hook, state)
        if quantizer := quantizer_of(self.group):
            quantizer.explain(GRADIENTS, _OWN_HOOK)

    @never_traced
    def run(self, bucket: dist.GradBucket) -> _Future:
        if self._own:
            return self._own(bucket)
        group, buffer, divisor = self.group, bucket.buffer(), self._divisor()
        if (quantizer := quantizer_of(group)) is None or buffer.is_sparse:
            return average_exactly(buffer, group, divisor)
        parameters = bucket.parameters()
        if any(is_exact := self._accumulating(parameters)):
            quantizer.explain(GRADIENTS, _ACCUMULATED)
        layout = layout_of_bucket(buffer, parameters, is_exact)
        if not (route := quantizer.route(GRADIENTS, "all_reduce", buffer, layout)):
            return average_exactly(buffer, group, divisor)
        # On a GPU, our second call is only a launch, and waiting for Gloo would hold the host.
        average = average_bucket(route, buffer, exact_group=group if buffer.is_cpu else None)
        factor = group.size() / divisor
        return average if factor == 1 else average.then(lambda done: done.value().mul_(factor))

    def _accumulating(self, parameters: list[torch.Tensor]) -> list[bool]:
        own = accumulating(parameters, is_joined=not is_in_backward())
        if not self._ddp()._join_config.enable:  # type: ignore[union-attr]
            return own
        with exact():  # A joined rank has to be told.
            dist.all_reduce(
                votes := torch.tensor(own, dtype=torch.int32, device=parameters[0].device), group=self.group
            )
        return votes.bool().tolist()

    def _divisor(self) -> float:
        if self.count_of_ranks is None:
            return self.group.size()
        self.count_of_ranks.wait()
        return self.count_of_ranks.result()[0].item()


_HOOKS: weakref.WeakKeyDictionary[Any, _Hook] = weakref.WeakKeyDictionary()  # By reducer.
_register_hook = dist._register_comm_hook


def recognise_ddp(module: Any) -> None:
    kind, reducer = module.DistributedDataParallel, vars(dist)["Reducer"]
    plain_init, plain_setstate = kind.__init__, kind.__setstate__
    register_builtin, set_count = dist._register_builtin_comm_hook, reducer._set_forward_pass_work_handle

    @functools.wraps(plain_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        plain_init(self, *args, **kwargs)
        is_collective = inspect.signature(plain_init).bind(self, *args, **kwargs).arguments.get("init_sync", True)
        _attach(self, bool(getattr(self, "_comm_hooks", None)), may_connect=is_collective)

    def setstate(self: Any, state: Any) -> None:
        plain_setstate(self, state)
        _attach(self, has_own_hook=False, may_connect=False)  # A copy's reducer is new, and one rank may copy alone.

    def register_comm_hook(reducer: Any, state: Any, comm_hook: Any) -> None:
        if hook := _HOOKS.get(reducer):
            hook.give_way(state, comm_hook)
        else:
            _register_hook(reducer, state, comm_hook)

    def register_builtin_comm_hook(reducer: Any, comm_hook_type: Any) -> None:
        if hook := _HOOKS.get(reducer):
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            hook.give_way(hook.group, getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook"))
        else:
            register_builtin(reducer, comm_hook_type)

    def set_count_of_ranks(reducer: Any, work: Any, divides_by_initial_size: bool) -> None:
        set_count(reducer, work, divides_by_initial_size)
        if hook := _HOOKS.get(reducer):  # A reducer with a hook leaves dividing to it.
            hook.count_of_ranks = None if divides_by_initial_size else work

    kind.__init__, kind.__setstate__, reducer._set_forward_pass_work_handle = init, setstate, set_count_of_ranks
    vars(dist).update(_register_comm_hook=register_comm_hook, _register_builtin_comm_hook=register_builtin_comm_hook)


def _attach(ddp: Any, has_own_hook: bool, may_connect: bool) -> None:
    """A model that can gain nothing keeps PyTorch's own reduction."""
    if not hasattr(ddp, "reducer") or (quantizer := quantizer_of(ddp.process_group)) is None:
        return
    if has_own_hook or ddp._use_python_reducer:
        quantizer.explain(GRADIENTS, _OWN_HOOK if has_own_hook else "compiled DDP reduces them one by one")
        return
    trained = [each for each in ddp._module_parameters if each.requires_grad]
    largest, nbytes = max(trained, key=torch.numel), sum(each.numel() * each.itemsize for each in trained)
    dtype = largest.dtype.to_real()
    if not quantizer.admits(GRADIENTS, largest.device, dtype, nbytes):
        return
    if may_connect:  # Otherwise the first bucket would hold the backward pass until every rank has reached it.
        quantizer.communicator(GRADIENTS, "all_reduce", largest.device, dtype, nbytes)
    _HOOKS[ddp.reducer] = hook = _Hook(ddp)
    _register_hook(ddp.reducer, hook, _Hook.run)
