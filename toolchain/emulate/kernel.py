"""A kernel compiled for a GPU, with the launcher's part: its parameters, and how many of its blocks fit at once."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..check.detector import Actor, Detector
from ..descriptors import is_descriptor_type, parameter_types, parameter_values
from ..errors import DoesNotFitError, ToolchainError, UnsupportedOpError
from ..gpu import GPUS, compile_for_gpu
from ..launcher import Grid
from ..ptx import parse_ptx
from ..specialization import Specialization
from .block import Block, Code
from .memory import Memory
from .opcodes import Array, bits_of
from .registers import PARAMETER_BYTES, WARP, Registers
from .steps import State

_REGISTERS_PER_SM = 65536
_FEWEST_REGISTERS = 32  # Per thread. Few kernels use less.
_TICK_NS = 1000  # Each reading of the clock takes this long, so that a loop that waits for a time ends.


class EmulatedKernel:
    plain_waits: Sequence[str] = ()  # What a compiler made of such a loop is simply run.
    threads: int | None = None  # It finds the races between its threads by itself.

    def __init__(self, specialization: Specialization, architecture: int) -> None:
        if (num_ctas := specialization.options().get("num_ctas", 1)) != 1:
            raise DoesNotFitError(f"the emulator has no thread-block clusters, so num_ctas must be 1, not {num_ctas}")
        compiled, gpu = compile_for_gpu(specialization, architecture), GPUS[architecture]
        ptx, metadata = parse_ptx(compiled.asm["ptx"]), compiled.metadata
        # Such a kernel has other parameters, so it cannot run up to the instruction.
        for instruction in ptx.instructions:
            if "bulk.tensor" in instruction.opcode:
                raise UnsupportedOpError(instruction, "(TMA); with arch=80 or 89, tensor descriptors need none")
        self._code, self._declared = Code(ptx.instructions, ptx.entry), ptx.parameters
        self._types = tuple(compiled.src.signature.values())
        self._block_size, self._shared_bytes = WARP * metadata.num_warps, metadata.shared
        if metadata.shared > gpu.shared_bytes:
            raise DoesNotFitError(
                f"{compiled.name} needs {metadata.shared} bytes of shared memory, "
                f"and a block on sm_{architecture} can have {gpu.shared_bytes}"
            )
        registers = self._block_size * (specialization.maxnreg or _FEWEST_REGISTERS)
        by_threads, by_shared = gpu.threads // self._block_size, gpu.shared_bytes // max(1, metadata.shared)
        self.resident = gpu.sm_count * max(1, min(by_threads, _REGISTERS_PER_SM // registers, by_shared))

    def pack(self, args: Sequence[Any]) -> Array:
        """The parameters' bits, as Triton's launcher lays them out. It appends two scratch pointers, null if unused."""
        words = [*(_word(kind, value) for kind, value in _flatten(self._types, args)), (64, 0), (64, 0)]
        if [bits for bits, _ in words] != [max(8, bits_of(kind)) for kind in self._declared.values()]:
            raise ToolchainError(f"the launcher's parameters {self._types} are not the PTX's, {self._declared}")
        return np.array([value % 2**bits for bits, value in words], f"u{PARAMETER_BYTES}")

    def start(
        self, actor: Actor, place: Grid, grid: Grid, arguments: Array, detector: Detector, clock_ns: Callable[[], int]
    ) -> Block:
        def new_state() -> State:
            sizes = {"tid": (0, 0, 0), "ntid": (self._block_size, 1, 1), "ctaid": place, "nctaid": grid}
            special = {f"%{name}.{axis}": sizes[name][index] for name in sizes for index, axis in enumerate("xyz")}
            registers, ticks = Registers(self._block_size, special), itertools.count(0, _TICK_NS)
            memory = Memory(actor, detector, self._block_size, self._shared_bytes)
            return State(registers, memory, registers.counts, arguments, lambda: clock_ns() + next(ticks), block.note)

        block = Block(actor, place, self._code, new_state, detector.seed)
        return block


def load_emulated(specialization: Specialization, architecture: int) -> EmulatedKernel:
    # 1, 1.0 and True are equal as keys, but not as constants.
    return _load(specialization, architecture, repr(specialization.constants))


@functools.lru_cache(maxsize=64)
def _load(specialization: Specialization, architecture: int, constants: str) -> EmulatedKernel:
    return EmulatedKernel(specialization, architecture)


def _flatten(types: Sequence[Any], args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(types, args, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif is_descriptor_type(kind):
            yield from zip(parameter_types(kind), parameter_values(value), strict=True)
        elif kind != "constexpr":
            yield kind, value


def _word(kind: str, value: Any) -> tuple[int, int]:
    """The number of bits, and the bits."""
    if kind.startswith("*"):
        return 64, value.data_ptr()
    bits = max(8, int(kind.lstrip("iufp")))
    if kind.startswith("fp"):
        return bits, int.from_bytes(struct.pack("<f" if bits == 32 else "<d", value), "little")
    return bits, int(value)
