"""Each fault is reported with its kind and its source line."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits
from planted_faults import no_barrier, plant

import thinreduce as tr
from thinreduce.kernels import packets


@triton.jit
def assembly(TEXT: tl.constexpr, operand):
    """Runs in every thread, with the result in $0 and a 64-bit operand in $1."""
    return tl.inline_asm_elementwise(TEXT, "=r,l", [operand.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit
def faulty_kernel(x_ptr, out_ptr, shift, FAULT: tl.constexpr):
    threads, offsets = tl.arange(0, 128), tl.arange(0, 512)
    if FAULT == "misaligned":
        tl.store(out_ptr + offsets, tl.load(tl.multiple_of(x_ptr + shift, 16) + offsets))
    elif FAULT == "out of bounds":
        tl.store(out_ptr + 513 + offsets, 1)
    elif FAULT == "undefined value":
        tl.store(out_ptr + threads, assembly("{ .reg .b16 a, b; mov.b16 a, 1; mov.b32 $0, {a, b}; }", threads))
    elif FAULT == "undefined address":
        tl.store(out_ptr + assembly("{ .reg .b32 a; and.b32 $0, a, 1; }", threads), 1)
    elif FAULT == "collision":
        tl.store(out_ptr + offsets % 16, offsets)
    elif FAULT == "no barrier":
        tl.store(out_ptr + threads, threads)
        tl.store(x_ptr + threads, tl.load(out_ptr + 127 - threads))
    elif FAULT == "programs":
        tl.store(out_ptr + threads, tl.program_id(0))
    elif FAULT == "deadlock":
        while tl.atomic_add(out_ptr, 0) == 0:
            pass
    elif FAULT == "divergent barrier":
        assembly("{ .reg .pred p; setp.lt.s64 p, $1, 32; @p bar.sync 0; mov.b32 $0, 0; }", threads)
        tl.debug_barrier()
    elif FAULT == "trap":
        assembly("{ .reg .pred p; setp.eq.s64 p, $1, 77; @p trap; mov.b32 $0, 0; }", threads)
    elif FAULT == "unknown instruction":
        tl.store(out_ptr + threads, assembly("{ .reg .b32 a; cvt.u32.u64 a, $1; sad.u32 $0, a, 5, 0; }", threads))
    elif FAULT == "unknown modifier":
        tl.store(out_ptr + threads, assembly("{ .reg .b32 a; cvt.u32.u64 a, $1; add.sat.s32 $0, a, a; }", threads))
    else:
        # What the faulty versions come close to.
        half = assembly("{ .reg .b16 a, b; mov.b16 a, 1; mov.b32 $0, {a, b}; }", threads) & 0xFFFF
        tl.store(out_ptr + threads, threads + half)
        tl.debug_barrier()
        tl.store(x_ptr + threads, tl.load(out_ptr + 127 - threads))
        tl.store(out_ptr + 512 + offsets % 16, offsets % 16)


def emulate(fault):
    x, out = torch.zeros(2, 1024, dtype=torch.int32)
    tr.emulate(lambda comm: tr.launch(faulty_kernel, 1 + (fault == "programs"), x, out, 3, fault), 1, seed=5)
    return x, out


# The kind, and what the report must mention. The last is a part of the source line.
FAULTS = {
    "misaligned": ("misaligned", "Misaligned access of 16 bytes", "x_ptr, bytes 12 to 28", "tl.multiple_of("),
    "out of bounds": ("out_of_bounds", "out_ptr has 4096 bytes, and this is bytes 4096 to 4100", "513 + offsets"),
    "undefined value": ("undefined", "Store of undefined bytes", "tl.store(out_ptr + threads, assembly("),
    "undefined address": ("undefined", "as an address", "tl.store(out_ptr + assembly("),
    "collision": ("collision", "different values", "offsets % 16, offsets)"),
    "no barrier": ("barrier_in_program", "thread 0 of", "thread 127 of", "tl.load(out_ptr + 127 - threads)"),
    "programs": ("race", "program 0", "program 1", "tl.store(out_ptr + threads, tl.program_id(0))"),
    "deadlock": ("deadlock", "sees out_ptr, bytes 0 to 4 = 0", "while tl.atomic_add"),
    "divergent barrier": ("deadlock", "32 threads, from thread 0", "96 threads, from thread 32", "tl.debug_barrier()"),
    "trap": ("trap", "Trap in thread 77", "@p trap"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_with_its_source_line(fault):
    kind, *mentions, source = FAULTS[fault]
    with pytest.raises(tr.DeadlockError if kind == "deadlock" else tr.RaceError) as caught:
        emulate(fault)
    report = str(caught.value)
    assert (caught.value.kind, caught.value.seed) == (kind, 5) and all(text in report for text in mentions), report
    assert any(f"{__file__}:" in line and source in line for line in report.splitlines()), report


@pytest.mark.parametrize(("fault", "opcode"), [("unknown instruction", "sad.u32"), ("unknown modifier", "add.sat.s32")])
def test_an_instruction_is_never_guessed(fault, opcode):
    with pytest.raises(tr.UnsupportedOpError, match=rf"(?s)does not support {opcode}\n.*test_faults.py:\d+"):
        emulate(fault)


def test_dropped_undefined_bytes_and_equal_stores_are_no_faults():
    x, out = emulate("none")
    assert x[:128].tolist() == list(range(128, 0, -1)) and out[512:528].tolist() == list(range(16))


@pytest.mark.integration
def test_a_deleted_barrier_in_signal(monkeypatch):
    config = tr.CommConfig("int8", plant(monkeypatch, tr.signal, debug_barrier=no_barrier))
    with pytest.raises(tr.RaceError, match=r"packets.py:\d+") as caught:
        tr.emulate(lambda comm: comm.all_reduce(torch.ones(20_000).bfloat16()), 2, config)
    assert caught.value.kind == "barrier_before_release"


@triton.jit
def split_by_reduction(pairs):
    is_second = tl.arange(0, 2) == 1
    return tl.xor_sum(tl.where(is_second, 0, pairs), -1), tl.xor_sum(tl.where(is_second, pairs, 0), -1)


@pytest.mark.integration
@pytest.mark.skipif(not triton.__version__.startswith(("3.6.", "3.7.")), reason="this Triton compiles it correctly")
@pytest.mark.parametrize("codec", ["int4", "int6"])
def test_a_miscompile_that_the_cpu_backend_cannot_show(monkeypatch, codec):
    plant(monkeypatch, packets, split=split_by_reduction)
    a, b = torch.randint(-8, 9, (2, 64, 64)).bfloat16(), torch.randint(-8, 9, (2, 64, 128)).bfloat16()

    def rank(comm):
        return comm.matmul_all_reduce(a[comm.rank], b[comm.rank])

    config = tr.CommConfig(codec)
    assert_same_bits(tr.run_ranks(rank, 2, config=config)[0], tr.reference_matmul_all_reduce(a, b, config))
    with pytest.raises(tr.RaceError, match=r"(?s)Shared memory.*tl.xor_sum") as caught:
        tr.emulate(rank, 2, config)
    assert caught.value.kind == "collision"
