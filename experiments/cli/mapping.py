"""`thinreduce mapping`."""

import argparse
import math
import sys
import warnings
from pathlib import Path
from typing import Any

from ...configs.mapping.rank_axis import RankAxis
from ...configs.mapping.sizes import WORLD_FACTORS
from ...configs.units import cdiv
from ...parallel.mapping import AXES, Mapping, axis_of, digits_of, placement_of
from ...parallel.transport.topology import equal_runs, gpu_islands

_EXAMPLE = {"tp_size": 8, "pp_size": 2, "moe_ep_size": 4, "ranks_per_numa": 4}
_MOST_RANKS = 1 << 22  # Every group is visited, to count those that cross.
_LINE_WIDTH = 100
_CROSSINGS = {"node": "nodes", "island": "islands inside a node"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "of a TensorRT-LLM checkpoint or engine (default: the sizes below; without any, this node or an example)"
    add("file", nargs="?", type=Path, metavar="CONFIG.json", help=what)
    for axis in AXES:
        flag, default = f"--{axis.replace('_', '-')}", "derived" if axis in ("moe_tp", "moe_ep") else 1
        add(f"{flag}-size", flag, type=int, metavar="N", help=f"default: {default}")
    add("--world-size", type=int, metavar="N", help="default: TP * PP * CP; without --tp, TP takes what is left")
    add("--gpus-per-node", type=int, metavar="N", help="default: 8")
    add("--ranks-per-numa", type=int, metavar="N", help="consecutive ranks per island (default: a whole node)")
    order = "CP varies fastest, as in newer releases of TensorRT-LLM (default: TP does)"
    add("--cp-innermost", action=argparse.BooleanOptionalAction, help=order)
    add("--rank", type=int, metavar="N", help="whose view to show (default: 0)")
    add("-o", "--out", type=Path, metavar="FILE", help="draw the layout to a .png, .pdf or .svg")


def run(file: Path | None, out: Path | None, **flags: Any) -> None:
    mapping, origin = _choose(file, {name: value for name, value in flags.items() if value is not None})
    if mapping.world_size > _MOST_RANKS:
        raise ValueError(f"at most {_MOST_RANKS:,} ranks can be shown, not {mapping.world_size:,}")
    axes = _axes_to_show(mapping)
    lines = [*origin, _summary(mapping), ""]
    for name, axis in axes.items():
        lines += _describe_axis(mapping, name, axis)
    print("\n".join([*lines, "", *_describe_rank(mapping, axes)]))
    if out is not None:
        from ...plots.mapping_diagram import draw_layout  # Only this needs matplotlib, which is slow to import.

        draw_layout(axes, placement_of(mapping), mapping.rank, _summary(mapping), out)
        print(f"Saved {out}")


def _choose(file: Path | None, given: dict[str, Any]) -> tuple[Mapping, list[str]]:
    """The mapping, and a line on where it came from if the user named none."""
    if file is not None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mapping = Mapping.from_file(file, **given)
        for warning in caught:
            print(f"warning: {warning.message}", file=sys.stderr)
        return mapping, []
    if any(name.endswith("_size") for name in given):
        return Mapping.from_dict({"tp_size": _implied_tp_size(given)} | given), []
    numa_of = {gpu: numa for numa, gpus in gpu_islands().items() for gpu in gpus}
    if len(numa_of) > 1:
        island = equal_runs([numa_of[gpu] for gpu in sorted(numa_of)])
        sizes = {"tp_size": len(numa_of), "gpus_per_node": len(numa_of), "ranks_per_numa": island}
        origin = "This node's GPUs as one TP group."
    else:
        sizes, origin = dict(_EXAMPLE), "An example."
    if "gpus_per_node" in given:
        del sizes["ranks_per_numa"]
    return Mapping.from_dict(sizes | given), [f"{origin} For your own layout, give a config.json or --tp 4 --pp 2."]


def _implied_tp_size(given: dict[str, Any]) -> int:
    """What the world leaves, or else what the MoE axes need. `Mapping` names any size that makes no sense."""
    sizes = {name: max(1, size) for name, size in given.items() if name.endswith("_size")}
    if "world_size" in sizes:
        return max(1, sizes["world_size"] // math.prod(sizes.get(name, 1) for name in WORLD_FACTORS))
    return math.prod(size for name, size in sizes.items() if name.startswith("moe"))


def _axes_to_show(mapping: Mapping) -> dict[str, RankAxis]:
    """Those with more than one rank. Without EP or clusters, MoE TP would only repeat TP."""
    names = AXES if mapping.moe_tp_size < mapping.tp_size else AXES[:3]
    return {name: axis_of(mapping, name) for name in [n for n in names if getattr(mapping, f"{n}_size") > 1] or ["tp"]}


def _summary(mapping: Mapping) -> str:
    factors = " x ".join(f"{name} {axis.size}" for name, axis in digits_of(mapping, moe=False).items())
    nodes = cdiv(mapping.world_size, mapping.gpus_per_node)
    islands = f", in islands of {mapping.ranks_per_numa}" if mapping.ranks_per_numa else ""
    return (
        f"{_count(mapping.world_size, 'rank')} ({'auto_parallel' if mapping.auto_parallel else factors}) "
        f"on {_count(nodes, 'node')} of {_count(mapping.gpus_per_node, 'GPU')}{islands}"
    )


def _describe_axis(mapping: Mapping, name: str, axis: RankAxis) -> list[str]:
    count, listed, cut = axis.world_size // axis.size, f"{name:<12}", False
    listed += f"{_count(count, 'group')} of {axis.size:,}:"
    crossing: dict[str | None, tuple[range, int]] = {}
    placement = placement_of(mapping)
    for group in axis.groups():
        if not cut:
            cut = listed.endswith("]") and len(f"{listed} {_members(group)}") > _LINE_WIDTH
            listed += " ..." if cut else f" {_members(group)}"
        kind = placement.widest_crossing(group)
        first, seen = crossing.get(kind, (group, 0))
        crossing[kind] = first, seen + 1
    lines = [listed]
    for kind, boundary in _CROSSINGS.items():
        if kind in crossing:
            first, seen = crossing[kind]
            example = f", first {_members(first)}" if seen < count else ""
            lines.append(f"{'':<12}! crossing {boundary}: {seen:,} of {_count(count, 'group')}{example}")
    return lines


def _describe_rank(mapping: Mapping, axes: dict[str, RankAxis]) -> list[str]:
    island = f", island {mapping.island_rank}" if mapping.ranks_per_numa else ""
    views = [
        f"{name:<12}position {axis.position(mapping.rank)} in {_members(axis.group(mapping.rank))}"
        for name, axis in axes.items()
    ]
    return [f"Rank {mapping.rank} is GPU {mapping.local_rank} of node {mapping.node_rank}{island}", *views]


def _members(group: range) -> str:
    return str(list(group)) if len(group) <= 4 else f"[{group[0]}, {group[1]}, ..., {group[-1]}]"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
