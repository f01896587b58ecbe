"""Fills in what a config leaves open from the tuning table. Only rank 0 reads that, so all ranks choose alike."""

import os
import warnings
from dataclasses import dataclass, replace

import torch

from ..configs.comm import AUTO_QUANTIZER, CommConfig, is_portable, within_sm_budget
from ..configs.formats.config_files import FilePath
from ..configs.formats.tuning_table import Machine, Tuned, default_table_path, nearest, read_table
from ..kernels.launch.catalog import codecs_of
from ..kernels.launch.plan import LaunchDescriptor, plan_call
from ..kernels.launch.resources import Resources
from .transport.rendezvous import Rendezvous
from .transport.topology import describe_hardware, processor_name

_LEAST_GAIN = 1.1  # Rounding is not worth less.
_LEAST_BYTES_BETWEEN_NODES = 1 << 20


@dataclass(frozen=True)
class Tuning:
    resources: Resources
    settings: tuple[Tuned, ...] = ()

    def with_codec(self, config: CommConfig, size_bytes: int, dtype: torch.dtype) -> tuple[CommConfig, tuple[str, ...]]:
        """Settles `codec="auto"`, and gives the reason."""
        if config.codec != "auto":
            return config, ()
        exact_us = {each.size_bytes: each.time_us for each in self._measured(replace(config, codec="none"), dtype)}
        both = [
            each for each in self._measured(replace(config, codec=AUTO_QUANTIZER), dtype) if each.size_bytes in exact_us
        ]
        if quantized := nearest(both, size_bytes):
            pays = (gain := exact_us[quantized.size_bytes] / quantized.time_us) >= _LEAST_GAIN
            reason = f"{AUTO_QUANTIZER} was measured at {gain:.2f} times none's speed, for {quantized.size_bytes} bytes"
        else:
            pays = self.resources.nodes > 1 and size_bytes >= _LEAST_BYTES_BETWEEN_NODES
            reason = "where `thinreduce tune` has not measured, auto quantizes only from 1 MiB, and between nodes"
        return replace(config, codec=AUTO_QUANTIZER if pays else "none"), (f"codec: {reason}",)

    def all_reduce_plan(
        self, config: CommConfig, numel: int, dtype: torch.dtype, channels: int = 0
    ) -> LaunchDescriptor:
        """Settings are tuned together, so they apply only where the config leaves all of them open."""
        plan = plan_call(config, numel, dtype, self.resources, channels=channels)
        is_open = is_portable(config) and not (config.chunk_bytes or config.num_sm)
        tuned = nearest(self._measured(config, dtype), numel * dtype.itemsize) if is_open else None
        if tuned is None or config.algorithm not in ("auto", tuned.algorithm):
            return plan
        num_sm = tuned.num_sm and within_sm_budget(config, tuned.num_sm)
        config = replace(config, algorithm=tuned.algorithm, chunk_bytes=tuned.chunk_bytes, num_sm=num_sm)
        try:
            plan = plan_call(config, numel, dtype, self.resources, channels=channels)
            reason = f"as tuned for {tuned.size_bytes} bytes"
            if num_sm != tuned.num_sm:
                reason += f", but on {num_sm} SMs, because the call overlaps with computation"
        except ValueError as error:
            reason = f"not as tuned, because {error}"
        return replace(plan, reasons=(*plan.reasons, f"algorithm, chunk_bytes, num_sm: {reason}"))

    def _measured(self, config: CommConfig, dtype: torch.dtype) -> list[Tuned]:
        """What was measured with the same codec and the same islands, which decide the bits."""
        if not self.settings or len(set(codecs_of(config))) > 1:  # The tuner times one codec for both phases.
            return []
        path = plan_call(replace(config, chunk_bytes=None, num_sm=None), 0, dtype, self.resources).config
        wanted = path.codec, path.group_size, path.ranks_per_numa if path.algorithm == "hierarchical" else None
        alike = [each for each in self.settings if (each.codec, each.group_size, each.ranks_per_numa) == wanted]
        return [each for each in alike if getattr(torch, each.dtype).itemsize == dtype.itemsize]


def require_table_choice(tuning: object) -> None:
    if not isinstance(tuning, bool | str | os.PathLike):
        raise TypeError(f"tuning must be True, False or the path of a table, not {tuning!r}")


def load_tuning(
    rendezvous: Rendezvous, device: torch.device, resources: Resources, tuning: FilePath | bool, timeout_s: float
) -> Tuning:
    """Collective."""
    settings: list[Tuned] = []
    path, problem = default_table_path() if isinstance(tuning, bool) else tuning, None
    has_table = os.path.exists(path) if tuning is True else bool(tuning)
    is_emulated = resources.device_type != device.type  # What was measured on the CPU says nothing about a GPU.
    if has_table and rendezvous.rank == 0 and rendezvous.size > 1 and not is_emulated:
        machine = Machine(describe_hardware(rendezvous, device, resources), rendezvous.size, resources.transport)
        try:
            table = read_table(path)
        except (OSError, ValueError) as error:
            problem = str(error)
        else:
            settings = table.get(machine, [])
            # One's own table need not cover every way in which one runs ranks here.
            is_own = tuning is True and any(processor_name(device) in each.hardware for each in table)
            if not (settings or is_own):
                problem = f"{path} has nothing for {machine.ranks} ranks over {machine.transport} on {machine.hardware}"
    shared = rendezvous.gather(settings, timeout_s)[0]
    if problem:
        warnings.warn(f"the tuning table is ignored: {problem}", stacklevel=3)
    return Tuning(resources, tuple(Tuned(*each) for each in shared))
