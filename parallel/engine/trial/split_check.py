"""Verifies that a model's own code is right on a rank's part of the activations, before the model is changed.

A cut is a place where the parallel model changes how activations are split. A stand-in of the model runs once whole,
with fresh noise put in at each cut. It runs again with one rank's part of that noise. Then:

- What arrives at each cut must be that rank's part of what arrived before, and the results must be the same.
- The guard must accept every op on the way that takes a part, and no part may outlive the call.
- In the autograd graph, a part must not meet a whole activation, which would get only a part of its gradient.
  It may meet a parameter that meets nothing whole, if that parameter's gradients are summed over the ranks.
  It must not pass through a custom autograd function, whose backward pass the trial does not run.
"""

import functools
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef

from ...integrations.residual_stream import start_of_stream
from ..guard.borders import DIMS, Held, arrived
from ..guard.escapes import EscapeWatcher
from ..guard.parts import Guard, plain, split_along
from ..hooks import change_input
from ..steps import Planning, parent_of
from .dtensor_trace import DTensorTrace
from .stand_in import Call, StandIn, Use

_TOLERANCE = 1e-4  # Both runs do the same arithmetic in fp32, but kernels may order it by the shape.


class Cut(NamedTuple):
    name: str  # Of the module.
    side: Callable[..., Any]  # `change_input` or `change_output`.
    arrives: Held
    leaves: Held

    @property
    def place(self) -> str:
        return f"the {'input' if self.side is change_input else 'output'} of {self.name}"


class SplitError(Exception):
    """Says why the activations cannot be split in that way."""


class SplitCheck:
    """Making one runs the stand-in, with the example inputs or else with guessed ones, to see what they reach.

    Attributes:
        problem: Why the whole model could not be run, if it could not.
        unsplittable: Why some of the `layers` cannot hold DTensors at all, by name.
        unsplittable_norms: The same for the `norms` of sequence parallelism.
    """

    def __init__(self, planning: Planning, layers: Collection[str], norms: Collection[str]) -> None:
        self._ranks, self._layers, self._norms = planning.sizes.tp, set(layers), set(norms)
        model, inputs = planning.modules[""], planning.example_inputs
        self._calls: dict[str, list[Call]] = {}  # Those that run, by the module that they call.
        self._reached: dict[str, set[str]] = {}  # The modules that those calls run, with gradients on.
        self._stand_in: Any = None
        self.problem: str | None = None
        self.unsplittable: dict[str, str] = {}
        self.unsplittable_norms: dict[str, str] = {}
        for place in trial_devices(planning):
            try:
                self._stand_in = StandIn(model, place, shared_by=planning.sizes.tp if norms else 1)
                guessed = self._stand_in.guessed_calls
                self._survey("", guessed("") if inputs is None else self._stand_in.calls_with(inputs))
                self.problem = None
                break
            except Exception as error:
                self.problem = describe(error)
        unreached = [name for name in layers if not self.reaches(name)] if self._stand_in else []
        with_own_code = [name for name in unreached if _has_own_code(planning.modules[name])]
        for root in filter(None, dict.fromkeys([*map(parent_of, unreached), *with_own_code])):
            with suppress(SplitError):
                self._survey(root, self._stand_in.guessed_calls(root))

    def reaches(self, name: str) -> bool:
        """Whether a call of the whole model runs this module."""
        return name in self._reached.get("", ())

    def root_for(self, parent: str, layers: list[str]) -> str | None:
        """The module whose calls run all these layers: the model, or else their parent, or None."""
        if all(map(self.reaches, layers)):
            return ""
        return parent if self._reached.get(parent, set()).issuperset(layers) else None

    def start_of_stream(self, layers: list[str]) -> str | None:
        """The first of these layers to run, if the model adds all their outputs unchanged to its residual stream."""
        self._stand_in.renew("")
        modules, call = self._stand_in.modules, min(self._calls[""], key=lambda each: each.is_training)
        return start_of_stream(modules[""], {name: modules[name] for name in layers}, lambda: self._stand_in.run(call))

    def verify(self, root: str, cuts: Sequence[Cut]) -> dict[str, Held]:
        """Returns the modules whose parameters meet only parts, and which parts. Raises `SplitError`."""
        uses: dict[Use, set[Held]] = {}
        needs_sequence = any(cut.leaves is Held.SEQUENCE for cut in cuts)
        if not (calls := [call for call in self._calls[root] if call.has_sequence or not needs_sequence]):
            raise SplitError("the model takes no sequence")
        for call in calls:
            whole = _Run(self._stand_in, self._ranks).traced(call, cuts)
            for use, held in whole.parameter_uses():
                uses.setdefault(use, set()).add(held)
            whole.require_builtin_backward()
            for rank in (0, self._ranks - 1):
                _Run(self._stand_in, self._ranks, rank, whole).traced(call, cuts)
        partial = {use: kinds for use, kinds in uses.items() if kinds != {Held.WHOLE}}
        for use, kinds in partial.items():
            if len(kinds) > 1 or not use.is_by_owner:
                raise SplitError(f"the parameters of {use.owner or 'the model'} would get a part of their gradients")
        return {use.owner: kinds.pop() for use, kinds in partial.items()}

    def _survey(self, root: str, calls: list[Call]) -> None:
        """Keeps the calls that run. If none does, raises the first one's error."""
        usable, errors = [], []
        for call in calls:
            try:
                self._watch(call)
                usable.append(call)
            except SplitError as error:
                errors.append(error)
        if not usable:
            raise errors[0] if errors else SplitError("its inputs are unknown")
        self._calls[root] = usable

    def _watch(self, call: Call) -> None:
        reached, odd = [], {}

        def hook(name: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
            if torch.is_grad_enabled():
                reached.append(name)
            if name in self._layers and not _is_plain_call([*args, *kwargs.values()], result):
                odd[name] = "does not take one tensor and give one, as a plain layer does"

        self._stand_in.renew(call.name)
        for name, module in self._stand_in.modules.items():
            module.register_forward_hook(functools.partial(hook, name), with_kwargs=True)
        with DTensorTrace(self._stand_in, self._layers | self._norms) as trace:
            run = _Run(self._stand_in, self._ranks).of(call)
        for use, _ in run.parameter_uses():
            if use.owner in self._layers and not use.is_by_owner:
                odd[use.owner] = "has parameters that the model reads without calling it"
        for name, fault in (trace.faults | odd).items():
            (self.unsplittable if name in self._layers else self.unsplittable_norms)[name] = fault
        self._reached.setdefault(call.name, set()).update(reached)


class _TrialGuard(Guard):
    """It is stricter than that of a real call, because the trial has no backward pass, and gathering is an option."""

    def __init__(self) -> None:
        super().__init__("tp")
        self._parts: set[StorageWeakRef] = set()  # By storage, so that views count.

    def note(self, x: torch.Tensor) -> None:
        self._parts.add(StorageWeakRef(x.untyped_storage()))

    def note_gradient_hook(self) -> None:
        raise SplitError("its code calls register_hook on split activations")

    def error(self, fault: object) -> Exception:
        return SplitError(str(fault))

    def require_none_kept(self) -> None:
        if not all(each.expired() for each in self._parts):
            gc.collect()  # It is slow, so it runs only when it may matter.
        if not all(each.expired() for each in self._parts):
            raise SplitError("its code keeps split activations after the call")


class _Run:
    """The whole run, or with `whole`, that of one rank, which is compared with it."""

    def __init__(self, stand_in: StandIn, ranks: int, rank: int = 0, whole: "_Run | None" = None) -> None:
        self._stand_in, self._ranks, self._rank, self._whole = stand_in, ranks, rank, whole
        self._generator = torch.Generator(stand_in.device).manual_seed(0)
        self._arrivals: list[tuple[str, Held, torch.Tensor]] = []
        self._noise: list[tuple[Held, torch.Tensor]] = []
        self._guard = _TrialGuard()

    def traced(self, call: Call, cuts: Sequence[Cut]) -> "_Run":
        self._stand_in.renew(call.name)
        for cut in cuts:
            cut.side(self._stand_in.modules[cut.name], functools.partial(self._cut, cut))
        self.of(call)._guard.require_none_kept()
        return self

    def of(self, call: Call) -> "_Run":
        try:
            with EscapeWatcher() if self._whole else nullcontext():
                results = self._stand_in.run(call)
            if not results:
                raise SplitError("the result holds no tensor")
            for result in results:
                self._arrive("the result", Held.WHOLE, result)
        except SplitError:
            raise
        except Exception as error:
            raise SplitError(f"its code fails{' on a part' if self._whole else ''} ({describe(error)})") from error
        if self._whole and len(self._arrivals) != len(self._whole._arrivals):
            raise SplitError("its code takes another path on a part")
        return self

    def parameter_uses(self) -> Iterator[tuple[Use, Held]]:
        sources = {id(noise): held for held, noise in self._noise}
        seen: dict[Held, set[Any]] = {held: set() for held in Held}
        for place, held, x in self._arrivals:
            for leaf in (node.variable for node in _nodes_behind(x, seen[held]) if hasattr(node, "variable")):
                if use := self._stand_in.uses.get(id(leaf)):
                    yield use, held
                elif (source := sources.get(id(leaf), Held.WHOLE)) != held:
                    raise SplitError(f"{place} must be {held.value}, and depends on a tensor that is {source.value}")

    def require_builtin_backward(self) -> None:
        """The backward pass of PyTorch's own ops mixes only what their forward pass does."""
        seen: set[Any] = set()
        for place, held, x in self._arrivals:
            for node in _nodes_behind(x, seen) if held in DIMS else ():
                if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
                    raise SplitError(f"{place} has a custom backward pass ({type(node).__name__})")

    def _cut(self, cut: Cut, x: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():  # No mode applies, not even that of the default device.
            noise = self._noise_for(cut, x)
        return split_along(self._guard, DIMS[cut.leaves], noise) if self._whole and cut.leaves in DIMS else noise

    def _noise_for(self, cut: Cut, x: torch.Tensor) -> torch.Tensor:
        self._arrive(cut.place, cut.arrives, x)
        if self._whole:
            noise = self._part(self._whole._noise[len(self._noise)][1], cut.leaves)
        else:
            noise = torch.randn(x.shape, generator=self._generator, dtype=torch.float32, device=self._stand_in.device)
            if cut.leaves in DIMS:
                # Parts of one distribution would have nearly the whole's mean and norm.
                dim = DIMS[cut.leaves]
                noise.movedim(dim, -1).mul_(
                    torch.linspace(0.5, 1.5, x.shape[dim], dtype=torch.float32, device=noise.device)
                )
            noise.requires_grad_()
        self._noise.append((cut.leaves, noise))
        return noise.clone(memory_format=torch.contiguous_format)

    def _arrive(self, place: str, held: Held, x: torch.Tensor) -> None:
        if self._whole:
            arrived(self._guard, held, place, x)
            x = plain(x)
            earlier, _, whole = self._whole._arrivals[len(self._arrivals)]
            if earlier != place or not is_close(x, self._part(whole, held)):
                raise SplitError(f"{place} comes out wrong")
        elif held is not Held.WHOLE and not x.isfinite().all():
            raise SplitError(f"{place} is not finite, so it cannot be compared")
        elif held is Held.DISTRIBUTED:
            given = next(noise for kind, noise in reversed(self._noise) if kind is held)
            if not is_close(x, given):
                raise SplitError(f"{place} has been changed")
        self._arrivals.append((place, held, x.new_empty(0) if self._whole else x.clone()))

    def _part(self, x: torch.Tensor, held: Held) -> torch.Tensor:
        if held not in DIMS:
            return x
        if held is Held.SEQUENCE and (x.dim() < 3 or x.shape[1] % self._ranks):
            raise SplitError(f"{self._ranks} ranks cannot share dim 1 of a tensor of shape {tuple(x.shape)}")
        return x.chunk(self._ranks, DIMS[held])[self._rank]


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if torch.equal(found, expected):
        return True
    found, expected = (each.detach() for each in (found, expected))
    if found.is_complex():
        found, expected = (torch.view_as_real(each.resolve_conj()) for each in (found, expected))
    found, expected = (each.double().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def _is_plain_call(arguments: list[Any], result: Any) -> bool:
    tensors = [position for position, each in enumerate(arguments) if torch.is_tensor(each)]
    return tensors == [0] and torch.is_tensor(result)


def _has_own_code(layer: nn.Module) -> bool:
    forward = getattr(layer.forward, "__func__", None)
    return bool(layer._forward_hooks) or forward not in (nn.Linear.forward, nn.Embedding.forward)


def _nodes_behind(x: torch.Tensor, seen: set[Any]) -> Iterator[Any]:
    nodes: list[Any] = [x.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            yield node


def trial_devices(planning: Planning) -> list[torch.device]:
    """In the order to try them. Some models have kernels that run only on a GPU."""
    return list(dict.fromkeys([torch.device("cpu"), planning.device]))


def describe(error: Exception) -> str:
    text = str(error).partition("\n")[0][:200]
    return text if isinstance(error, SplitError) else f"{type(error).__name__}: {text}"
