"""Decides between which tensor-parallel layers the activations stay split. Shapes only propose; a trial run decides.

Everywhere else a layer takes and gives whole tensors, which costs an all-gather and is always right.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from ..guard.borders import Held
from ..hooks import change_input, change_output
from ..steps import Planning, is_within, without_numbers
from .split_check import Cut, SplitCheck, SplitError

_Found = TypeVar("_Found")
NEEDS_INPUTS = "Give parallelize example_inputs with which it runs"


@dataclass
class Pairs:
    """Where the activations stay split, and where they do not.

    Attributes:
        layers: For each module, the children between which activations stay split.
        summed: The modules whose parameters meet those activations, so that each rank has a part of their gradients.
        gathered: For each module in which they cannot stay split, why not.
    """

    columns: Collection[str]
    layers: dict[str, list[str]] = field(default_factory=dict)
    summed: list[str] = field(default_factory=list)
    gathered: dict[str, str] = field(default_factory=dict)

    def cuts(self, parents: Collection[str], scattering: Collection[str] = ()) -> list[Cut]:
        """Those of the `scattering` parents are entered and left as sequence parallelism does it."""
        cuts = []
        for parent in parents:
            entered, left = (Held.DISTRIBUTED, Held.SEQUENCE) if parent in scattering else (Held.WHOLE, Held.WHOLE)
            for name in self.layers[parent]:
                before, after = (entered, Held.FEATURES) if name in self.columns else (Held.FEATURES, left)
                cuts += [Cut(name, change_input, before, Held.WHOLE), Cut(name, change_output, Held.WHOLE, after)]
        return cuts


def proposed_by_shapes(planning: Planning, parent: str, columns: Collection[str], rows: Collection[str]) -> list[str]:
    """A row-wise layer, and the column-wise ones that fill its input. A fused QKV projection does not."""
    layers = {name: planning.modules[name] for name in planning.children(parent)}
    linears = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    own_columns, paired = [name for name in linears if name in columns], set()
    for row in (name for name in linears if name in rows):
        width = layers[row].in_features
        if filling := [name for name in own_columns if layers[name].out_features == width]:
            # Keys and values may be narrower than the queries.
            earlier = [name for name in own_columns if linears.index(name) < linears.index(row)]
            paired |= {row, *filling, *(name for name in earlier if layers[name].out_features < width)}
    return [name for name in linears if name in paired]


def verified_pairs(
    check: SplitCheck, proposals: dict[str, list[str]], columns: Collection[str], rows: Collection[str]
) -> Pairs:
    pairs = Pairs(columns, dict(proposals))
    by_root: dict[str, list[str]] = {}
    for parent, layers in proposals.items():
        if (root := check.root_for(parent, layers)) is not None:
            by_root.setdefault(root, []).append(parent)
        else:
            cause = f"the model cannot be tried ({check.problem})" if check.problem else "no trial run uses its layers"
            pairs.gathered[parent] = f"{cause}. {NEEDS_INPUTS}"

    for root, parents in by_root.items():

        def verify(chosen: list[str], root: str = root) -> list[str]:
            summed = list(check.verify(root, pairs.cuts(chosen)))
            for name in summed:
                if name in columns or name in rows or not is_within(name, chosen):
                    raise SplitError(f"{name} would get only a part of its gradient")
            return summed

        summed, failures = most_that_pass(parents, verify)
        pairs.summed += summed or []
        pairs.gathered |= failures
    pairs.layers = {parent: layers for parent, layers in proposals.items() if parent not in pairs.gathered}
    return pairs


def most_that_pass(names: list[str], verify: Callable[[list[str]], _Found]) -> tuple[_Found | None, dict[str, str]]:
    """What `verify` returns for as many of the names as pass it together, and why each other one does not.

    Like modules of different layers pass or fail as one, so that the number of runs does not grow with the depth.
    """
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(without_numbers(name), []).append(name)
    found: _Found | None = None
    passed: list[str] = []
    failures: dict[str, str] = {}
    for more in [names, *kinds.values()] if len(kinds) > 1 else [names]:
        try:
            found = verify(passed + more)
        except SplitError as error:
            failures |= dict.fromkeys(more, str(error))
            continue
        passed += more
        if len(passed) == len(names):
            break
    return found, {name: reason for name, reason in failures.items() if name not in passed}
