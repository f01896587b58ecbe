"""Error feedback: what quantizing drops from one call is added to the next, so that no bias builds up."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..kernels.launch.ownership import PHASES, Ownership
from .errors import CommError
from .transport.streams import allocate_lasting, hold_for_stream, is_capturing
from .transport.work import Work

STATE_VERSION = 2
_LAYOUTS = {1: ("numel", "rank", "world_size", "group_size"), 2: ("rank", *Ownership._fields)}
Residuals = dict[str, torch.Tensor]


class ErrorFeedback:
    """The residuals of one rank. Pass the same object to every `all_reduce` whose errors are to cancel.

    Those are the calls on one tensor, step after step, or the row-parallel sums of one forward pass. Each rounding has
    a residual. Without the one for the sum, a small value next to large ones would be dropped from it for ever.

    Args:
        scaler: For gradients that still have this scaler's factor in them. The residuals then grow with its scale, and
            are dropped when that falls, as it does after a skipped step.
    """

    def __init__(self, *, scaler: torch.amp.GradScaler | None = None) -> None:
        require_scaler(scaler)
        self._scaler = scaler
        self._scale: torch.Tensor | None = None  # The scaler's, at the last call.
        self._layout: dict[str, int] = {}  # The rank, and the fields of the last call's `Ownership`.
        self._residuals: Residuals = {}
        self._fits: dict[str, int] = {}  # What every call must have in common. It is empty if the residuals are zero.
        self._is_zero = (
            True  # Whether they are. Unlike `_fits`, it changes when a call runs, and not when it is issued.
        )
        self._is_captured = False
        self._in_graphs: dict[int, torch.Tensor] = {}
        self._streams: set[int] = set()  # That the allocator knows to use the present residuals.
        self._work: weakref.ref[Work] | None = None  # Of its latest async call.

    @torch.inference_mode()
    def reset(self) -> None:
        """Drops the residuals, for a new forward pass or after a discarded result. The length may then change."""
        _wait_for_calls(self)
        for residual in self._residuals.values():
            hold_for_stream([residual], self._in_graphs, set())
            residual.zero_()
        self._fits, self._is_zero, self._is_captured = {}, True, False

    def state_dict(self) -> dict[str, Any]:
        """A copy, for this rank's checkpoint. It holds only tensors and integers."""
        _wait_for_calls(self)
        if self._is_zero and not self._in_graphs:  # A replay changes the residuals unseen.
            return {"format_version": STATE_VERSION, "layout": {}, "residuals": {}}
        growth = _growth(self, _current_scale(self))
        residuals = {name: each * growth for name, each in self._residuals.items()}
        return {"format_version": STATE_VERSION, "layout": dict(self._layout), "residuals": residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"format_version", "layout", "residuals"}:
            raise ValueError("this is not the state_dict of an ErrorFeedback")
        version, layout, residuals = state["format_version"], state["layout"], state["residuals"]
        if isinstance(version, int) and version > STATE_VERSION:
            raise ValueError(f"this state has format version {version}, and needs a newer thinreduce")
        if version not in list(_LAYOUTS) or not isinstance(layout, Mapping) or not isinstance(residuals, Mapping):
            raise ValueError(
                "this state is corrupt: it needs format version 1 or 2, and a dict each for layout and residuals"
            )
        lengths = _stored_lengths(layout, version) if layout else {}
        if residuals.keys() != lengths.keys():
            raise ValueError(f"this state is corrupt: its residuals are {list(residuals)}, not {list(lengths)}")
        for name, each in residuals.items():
            is_vector = isinstance(each, torch.Tensor) and each.is_floating_point() and each.shape == (lengths[name],)
            if not is_vector or each.is_meta or each.layout is not torch.strided or not each.isfinite().all():
                raise ValueError(f"this state is corrupt: residual {name!r} is not {lengths[name]} finite numbers")
        _wait_for_calls(self)
        # A checkpoint that was cast as a whole has residuals in 16 bits.
        _restore(self, layout, {name: each.detach().to(torch.float32, copy=True) for name, each in residuals.items()})
        self._scale = None

    def __getstate__(self) -> dict[str, Any]:
        _wait_for_calls(self)
        return vars(self) | {"_is_captured": False, "_in_graphs": {}, "_streams": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ErrorFeedback.__init__(self)
        _restore(self, state["_layout"], state["_residuals"])
        vars(self).update({name: value for name, value in state.items() if name not in ("_layout", "_residuals")})


def require_scaler(scaler: Any) -> None:
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")


def attach(feedback: ErrorFeedback, layout: Mapping[str, int], device: torch.device) -> None:
    """Ties it to a length and a rank at the first call, and raises for another one later."""
    for name, value in feedback._fits.items():
        if value != layout[name]:
            raise ValueError(f"this ErrorFeedback was made for {name} {value}, not {layout[name]}: reset() it first")
    if feedback._is_captured and layout != feedback._layout and not is_capturing(device):
        raise ValueError("a CUDA graph has captured this ErrorFeedback with another plan: reset() it first")
    if not feedback._fits:
        feedback._fits = {name: layout[name] for name in ("numel", "rank", "world_size")}


def note_async_call(feedback: ErrorFeedback, work: Work) -> None:
    feedback._work = weakref.ref(work)


def _wait_for_calls(feedback: ErrorFeedback) -> None:
    """A kernel that still runs would see the residuals change, and the ranks' sums could then differ."""
    work, feedback._work = feedback._work and feedback._work(), None
    # A capture can wait only for its own calls, and does so before it ends.
    if work and not any(is_capturing(each.device) for each in feedback._residuals.values()):
        with contextlib.suppress(CommError):  # The communicator raises it.
            work.wait()


def residuals_for_call(
    feedback: ErrorFeedback,
    layout: Mapping[str, int],
    device: torch.device,
    op: str,
    add_up: Callable[[torch.Tensor], None],
) -> Iterable[torch.Tensor]:
    """One for each phase, for a launch on the current stream. `add_up` is an exact all-reduce in place."""
    if layout != feedback._layout or feedback._residuals["input"].device != device:
        _lay_out(feedback, layout, device, op, add_up)
    residuals = feedback._residuals.values()
    feedback._is_zero, feedback._is_captured = False, feedback._is_captured or is_capturing(device)
    if (scale := _current_scale(feedback)) is not None:
        with torch.inference_mode():
            torch._foreach_mul_(list(residuals), _growth(feedback, scale))
            # In place, so that the replays of a CUDA graph see it.
            feedback._scale = scale if feedback._scale is None else feedback._scale.copy_(scale)
        hold_for_stream([feedback._scale], feedback._in_graphs, set())
    hold_for_stream(residuals, feedback._in_graphs, feedback._streams)
    return residuals


@torch.inference_mode()  # In it, any tensor can be written.
def _lay_out(
    feedback: ErrorFeedback,
    layout: Mapping[str, int],
    device: torch.device,
    op: str,
    add_up: Callable[[torch.Tensor], None],
) -> None:
    """Other ranks may now round the sums, so the residuals move to them, and the bits do not depend on who does."""
    new, rank = _ownership(layout), layout["rank"]
    old = {name: each.to(device) for name, each in feedback._residuals.items()}
    if feedback._is_zero:
        residuals = {name: _zeros(new.length(name), device, old.get(name)) for name in PHASES}
    else:
        before, residuals = _ownership(feedback._layout), {"input": old["input"]}
        whole = {name: _spread(old[name], before, name, rank) for name in ("island", "sum")}
        if before.has_sums and before.shards > 1 and before != new:
            add_up(whole["sum"])
        for name, values in whole.items():
            residuals[name] = _zeros(new.length(name), device, old[name])
            for place, held in new.parts(name, rank):
                residuals[name][held], values[place] = values[place], 0
        # What no rank will add to a sum any more joins the input.
        residuals["input"] += whole["island"]
        if not new.has_sums:
            residuals["input"] += whole["sum"] * (1 if op == "avg" else 1 / new.world_size)
    feedback._layout, feedback._residuals, feedback._streams = dict(layout), residuals, set()
    feedback._scale = None if feedback._scale is None else feedback._scale.to(device)


def _spread(residual: torch.Tensor, ownership: Ownership, phase: str, rank: int) -> torch.Tensor:
    """Over the whole tensor, with zeros where other ranks have it."""
    whole = residual.new_zeros(ownership.length("input"))
    for place, held in ownership.parts(phase, rank):
        whole[place] = residual[held]
    return whole


def _zeros(length: int, device: torch.device, spare: torch.Tensor | None) -> torch.Tensor:
    """Memory that is large enough serves again, so that a capture after a warm-up allocates nothing."""
    if spare is None or spare.untyped_storage().nbytes() < 4 * length:
        spare = allocate_lasting(device, lambda: torch.empty(length, dtype=torch.float32, device=device))
    return spare.as_strided((length,), (1,)).zero_()


@torch.inference_mode()
def reset_unless(is_kept: torch.Tensor, feedbacks: Iterable[ErrorFeedback]) -> None:
    """`reset`, decided by a boolean on the device, for which the host does not wait."""
    for feedback in feedbacks:
        for residual in feedback._residuals.values():
            residual.mul_(is_kept)


def _current_scale(feedback: ErrorFeedback) -> torch.Tensor | None:
    if feedback._scaler is None or not feedback._residuals:
        return None
    # get_scale() would wait for the GPU. A scaler makes its state at first use, and later writes to it.
    with torch.inference_mode(False):
        return feedback._scaler.scale(feedback._residuals["sum"].new_ones(()))


def _growth(feedback: ErrorFeedback, scale: torch.Tensor | None) -> Any:
    """The residuals' factor for a call at this loss scale."""
    if scale is None or feedback._scale is None:
        return 1.0
    growth = (scale / feedback._scale).nan_to_num(0.0, 0.0)  # A scale can fall to zero.
    return torch.where(growth >= 1, growth, 0.0)


def _ownership(layout: Mapping[str, Any]) -> Ownership:
    if "group_size" in layout:  # In version 1, each rank had one shard of whole groups.
        numel, world_size = layout["numel"], layout["world_size"]
        return Ownership(numel, world_size, numel or 1, layout["group_size"], world_size)
    return Ownership(*(layout[name] for name in Ownership._fields))


def _stored_lengths(layout: Mapping[str, Any], version: int) -> dict[str, int]:
    ownership = _ownership(layout) if layout.keys() == set(_LAYOUTS[version]) else None
    if not (ownership and ownership.is_possible() and layout["rank"] in range(ownership.world_size)):
        raise ValueError(f"this state is corrupt: {dict(layout)} is not a layout of {', '.join(_LAYOUTS[version])}")
    if version == 1:
        return {"input": ownership.length("sum") * ownership.world_size, "sum": ownership.length("sum")}
    return {name: ownership.length(name) for name in PHASES}


def _restore(feedback: ErrorFeedback, layout: Mapping[str, int], residuals: Residuals) -> None:
    """From either version."""
    feedback._layout, feedback._residuals, feedback._fits, feedback._is_zero = {}, {}, {}, not layout
    feedback._streams = set()
    if layout:
        ownership, empty = _ownership(layout), residuals["input"][:0]
        feedback._layout = {"rank": layout["rank"], **ownership._asdict()}
        feedback._fits = {name: layout[name] for name in ("numel", "rank", "world_size")}
        for name in PHASES:
            stored, length = residuals.get(name, empty), ownership.length(name)
            feedback._residuals[name] = torch.nn.functional.pad(stored, (0, length - len(stored)))
