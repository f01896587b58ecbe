"""What the planners share: the model's modules by name, and the steps that will change them."""

import difflib
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ...configs.engine.config import ParallelEngineConfig
from ...configs.engine.module_patterns import matches
from .guard.borders import Trusted, close_after_call, watched
from .guard.parts import Guard
from .hooks import wrap_forward
from .parallel_dims import Layout, Sizes


class Step(NamedTuple):
    name: str  # Of the module.
    description: str  # Empty for what the user need not hear of.
    apply: Callable[[Layout], object]


@dataclass
class Planning:
    """A planner reads the model, and only adds to the lists."""

    modules: dict[str, Any]  # By name, parents first. The model itself is "".
    config: ParallelEngineConfig
    sizes: Sizes
    device: torch.device
    example_inputs: Any = None
    is_guarded: bool = True
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    with_split_activations: list[str] = field(default_factory=list)  # The modules in which TP keeps them split.

    def add(
        self,
        name: str,
        description: str,
        change: Callable[..., object] = lambda module, layout: None,
        *arguments: Any,
        trusted: Trusted | None = None,
        is_first: bool = False,
    ) -> None:
        """A step that calls `change(module, *arguments, layout)`, inside the hooks of `trusted` if there is a guard."""
        apply: Any = functools.partial(change, self.modules[name], *arguments)
        if trusted and self.is_guarded:
            apply = trusted.around(self.modules[name], apply)
        self.steps.insert(0 if is_first else len(self.steps), Step(name, description, apply))

    def matching(self, field: str, patterns: Iterable[str]) -> list[str]:
        """The names that any pattern matches, in the model's order. Each pattern must match one."""
        found = set()
        for pattern in patterns:
            names = [name for name in self.modules if name and matches(pattern, name)]
            if not names:
                nearest = difflib.get_close_matches(pattern, self.modules, n=1, cutoff=0.3)
                hint = f" The nearest name is {nearest[0]!r}." if nearest else ""
                raise ValueError(f"{field}: the pattern {pattern!r} matches no module.{hint}")
            found.update(names)
        return [name for name in self.modules if name in found]

    def callable_matches(self, field: str, patterns: Iterable[str]) -> list[str]:
        """The same, for what takes effect when the module is called."""
        names = self.matching(field, patterns)
        for name in names:
            if type(self.modules[name]).forward is nn.Module.forward:
                raise ValueError(f"{field}: {name} is a container, which is never called. Name what is inside it")
        return names

    def caller_of(self, name: str) -> str:
        """The nearest ancestor that is not a mere container."""
        name = parent_of(name)
        while name and type(self.modules[name]).forward is nn.Module.forward:
            name = parent_of(name)
        return name

    def wrap(self, name: str, description: str, around: Callable[..., Any]) -> None:
        """Adds a step that calls `wrap_forward` for this module."""
        caller = self.modules[self.caller_of(name)]
        self.add(name, description, lambda module, layout: wrap_forward(caller, module, around))

    def children(self, name: str) -> list[str]:
        """Those that have parameters."""
        own = self.modules[name].named_children()
        return [f"{name}.{key}".lstrip(".") for key, child in own if next(child.parameters(), None) is not None]

    def new_guard(self, axis: str, splitting: list[str], callers: Iterable[str] = ()) -> Guard | None:
        """Parts live in the calls of the `splitting` modules. The user may call those, and the `callers`, directly."""
        if not self.is_guarded:
            return None
        guard, modules = Guard(axis), {name: self.modules[name] for name in ("", *callers, *splitting)}

        def start(model: nn.Module, layout: Layout) -> None:
            guard.mesh = layout.axis(axis)
            for name, module in modules.items():
                close_after_call(module, name, guard)

        self.add("", "", start)
        for name in dict.fromkeys(splitting):
            self.wrap(name, "", watched)
        return guard

    def no_effect(self, field: str, reason: str) -> None:
        self.warnings.append(f"{field} has no effect, because {reason}")

    def leave_whole(self, name: str, reason: str) -> None:
        """For a module that the model's own plan would split."""
        self.add(name, f"left whole over tp, because it {reason}")

    def turn_cache_off(self) -> None:
        """A Hugging Face model keeps keys and values even in training. Its text model may have a config of its own."""
        root: Any = getattr(self.modules[""], "config", None)
        text = root.get_text_config(decoder=True) if hasattr(root, "get_text_config") else None
        caching: list[Any] = [each for each in (root, text) if getattr(each, "use_cache", False)]

        def turn_off(model: nn.Module, layout: Layout) -> None:
            for each in caching:
                each.use_cache = False

        if caching and not any("use_cache" in step.description for step in self.steps):
            self.add("", "use_cache off by default", turn_off)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def without_numbers(name: str) -> str:
    """The pattern that matches this module in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "{*}", name)


def is_within(name: str, ancestors: Iterable[str]) -> bool:
    return any(not ancestor or f"{name}.".startswith(f"{ancestor}.") for ancestor in ancestors)


def outermost(names: list[str]) -> list[str]:
    kept: list[str] = []
    for name in names:
        if not is_within(name, kept):
            kept.append(name)
    return kept
