"""Two ways to change another library's behaviour from outside."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch.distributed as dist


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action(module)`. Importing it here would cost seconds, and precede the program's own settings."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    self._action(module)

            spec.loader.exec_module = exec_module
        return spec


def with_all_reduce(function: Any, all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` in which `dist.all_reduce` is another. Nothing else in its module, or elsewhere, changes."""
    scope = {**function.__globals__, "dist": _Distributed(all_reduce)}
    del scope["__name__"]  # Dynamo would otherwise look `dist` up in the module of that name.
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Distributed:
    def __init__(self, all_reduce: Callable[..., Any]) -> None:
        self.all_reduce = all_reduce

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)
