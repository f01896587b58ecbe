"""Finds, in a trial run, the modules whose code would mix DTensors with plain tensors, which PyTorch refuses.

Once a module is distributed, its parameters and buffers are DTensors. So are its input and its output, in its `forward`
and in the forward hooks that it already has, and so is whatever is computed from any of these.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..guard.parts import operands
from .stand_in import StandIn


class DTensorTrace(TorchDispatchMode):
    """For the next run of the stand-in, in which the `distributed` modules are watched.

    Attributes:
        faults: Why some of them cannot be distributed, by name.
    """

    def __init__(self, stand_in: StandIn, distributed: Collection[str]) -> None:
        super().__init__()
        self.faults: dict[str, str] = {}
        self._sources: Any = WeakIdKeyDictionary()
        self._running: list[str] = []
        within: dict[str, str] = {}
        for name, module in stand_in.modules.items():
            if name in distributed:
                within |= {inner: name for inner, _ in module.named_modules(prefix=name)}
                self._sources.update((each, name) for each in module.buffers())
                module.register_forward_pre_hook(functools.partial(self._enter, name), with_kwargs=True)
                module.register_forward_hook(self._leave)
        self._parameters = {key: within[use.owner] for key, use in stand_in.uses.items() if use.owner in within}

    def _enter(self, name: str, _: Any, args: Any, kwargs: Any) -> Any:
        def distributed(x: torch.Tensor) -> torch.Tensor:
            self._sources[alias := x.view_as(x)] = name
            return alias

        self._running.append(name)
        return tree_map_only(torch.Tensor, distributed, (args, kwargs))

    def _leave(self, _: Any, args: Any, result: Any) -> Any:
        def local(x: torch.Tensor) -> torch.Tensor:
            self._sources.pop(copied := x.clone(), None)
            return copied

        self._running.pop()
        return tree_map_only(torch.Tensor, local, result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = [(x, self._parameters.get(id(x)) or self._sources.get(x)) for x in operands(*args, *kwargs.values())]
        if name := next((source for _, source in given if source), None):
            # DTensor takes a plain scalar as replicated.
            if all(source or (x.dim() < 2 and x.numel() == 1) for x, source in given):
                self._sources.update((each, name) for each in operands(result))
            elif name in self._running:
                fault = "has a forward or a forward hook that would mix DTensors with plain tensors"
                self.faults.setdefault(name, f"{fault}, in {func.overloadpacket.__name__}")
            else:
                self.faults.setdefault(name, "has parameters that the model reads without calling it")
        return result
