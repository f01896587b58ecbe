"""Ranks with copies of an activation must draw the same random numbers, and ranks with parts different ones."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..transport.streams import is_capturing


@contextmanager
def own_random_numbers(device: torch.device, coordinates: object) -> Iterator[None]:
    """Inside the block, ranks with different `coordinates` draw independently. Afterwards they agree as before.

    The numbers depend only on PyTorch's own random state. So whatever saves and restores that, as recomputation and a
    checkpoint of the run do, gets the same numbers again.
    """
    if is_capturing(device):
        raise RuntimeError("a CUDA graph cannot capture dropout on split activations, which needs a new seed each time")
    generators = generators_for(device)
    shared = [each.get_state() for each in generators]
    digest = hashlib.sha256(torch.cat(shared).numpy().tobytes() + repr(coordinates).encode()).digest()
    own = [each.manual_seed(int.from_bytes(digest[:7], "little")).get_state() for each in generators]
    try:
        yield
    finally:
        for generator, before, seeded in zip(generators, shared, own, strict=True):
            has_drawn = not torch.equal(generator.get_state(), seeded)
            generator.set_state(before)
            if has_drawn:
                torch.rand(1, device=generator.device)  # Or the next block would draw the same numbers.


def generators_for(device: torch.device) -> list[torch.Generator]:
    """Code on a GPU may draw from the CPU's too, as a kernel does that takes its seed as an argument."""
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


def hooks_depth() -> int:
    """How many activation checkpoints, and other hooks on saved tensors, are in force."""
    stack = []
    while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    return len(stack)


def require_repeatable(depth_when_split: int) -> None:
    """Under an outer hook, a checkpoint gets its inputs back as plain tensors, and would recompute with other masks."""
    if max(depth_when_split, 1) < hooks_depth():
        raise RuntimeError(
            "dropout on split activations cannot be recomputed by a checkpoint that lies inside another checkpoint, or "
            "inside saved_tensors_hooks. Remove the inner checkpoint, or name its module in recompute_plan"
        )
