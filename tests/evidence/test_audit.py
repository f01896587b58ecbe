"""The shipped kernels pass the audit, and a broken kernel fails each of its rules."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import FLOATS

import thinreduce as tr
from thinreduce.kernels import plan
from thinreduce.kernels.specializations import gpu_specializations, specialize_idle, specialize_leave
from thinreduce.parallel import link
from thinreduce.toolchain.audit.report import ARCHITECTURES, audit_specializations
from thinreduce.toolchain.audit.rules import RULES
from thinreduce.toolchain.intrinsics import STORE_ASM, load_acquire, store_release, thread_ids


def test_the_default_all_reduce_passes_on_every_architecture():
    named = dict(gpu_specializations(tr.CommConfig(), torch.bfloat16, 8))
    report = audit_specializations([("two_shot", named["two_shot sum"])])
    assert report.ok, report
    assert [kernel.architecture for kernel in report.kernels] == [80, 89, 90, 100, 120]
    assert all(kernel.access_widths[16] and len(kernel.hot_loops) > 2 for kernel in report.kernels)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_kernel_of_the_default_config_passes_on_every_architecture():
    report = tr.audit()
    assert report.ok and len(report.kernels) == 29 * len(ARCHITECTURES), report


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("codec", list(tr.CODECS)[1:])
def test_every_kernel_of_the_other_codecs_passes(codec):
    """Each kernel gets one architecture and one dtype, in turn. `thinreduce audit` can do the whole product."""
    offset = list(tr.CODECS).index(codec)
    variants = [list(gpu_specializations(tr.CommConfig(codec), dtype, 8)) for dtype in FLOATS]
    for turn, architecture in enumerate(ARCHITECTURES):
        kernels = range((turn + offset) % len(ARCHITECTURES), len(variants[0]), len(ARCHITECTURES))
        report = audit_specializations([variants[(index + offset) % 3][index] for index in kernels], [architecture])
        assert report.ok, report


def test_the_kernels_without_payload_pass():
    report = audit_specializations([("idle", specialize_idle()), ("leave", specialize_leave())])
    assert report.ok and len(report.kernels) == 2 * len(ARCHITECTURES), report


def test_the_audit_sees_what_the_launcher_loads(monkeypatch):
    loaded, config = [], tr.CommConfig(codec="int8")
    monkeypatch.setitem(plan._DEFAULTS, "cpu", plan._DEFAULTS["cuda"])
    monkeypatch.setattr(link, "load", lambda specialization, *_: loaded.append(specialization) or (lambda *_: None))
    tr.run_ranks(lambda comm: comm.prepare(torch.ones(1_234_567).half(), "avg"), 2, config=config)
    assert dict(gpu_specializations(config, torch.float16, 2))["two_shot avg"] in loaded


@triton.jit
def scale_kernel(x_ptr, out_ptr, rounds):
    offsets = tl.arange(0, 1024)
    for index in tl.range(rounds):
        tl.store(out_ptr + index * 1024 + offsets, tl.load(x_ptr + index * 1024 + offsets) * 3.0)


def test_the_figures_of_a_simple_kernel():
    report = tr.audit_kernel(scale_kernel, torch.zeros(4), torch.zeros(4), 7, architectures=[90])
    (kernel,) = report.kernels
    (loop,) = kernel.hot_loops
    assert (set(kernel.access_widths), kernel.barriers, kernel.shared_bytes, kernel.spill_bytes) == ({16}, 0, 0, 0)
    # One multiply per element, a quarter each of a load and a store, and the loop's own arithmetic.
    assert loop.name == "scale_kernel" and 1.5 <= loop.instructions_per_element < 4
    assert "sm_90" in repr(report) and "0 violation(s)" in repr(report)


@triton.jit
def exchange_kernel(comm, x_ptr, n, FAULT: tl.constexpr):
    """Sends a tile to a peer with a hand-written signal and wait."""
    offsets, lane = tl.arange(0, 32768 if FAULT == "huge tile" else 2048), thread_ids()
    theirs, mine = tr.workspace(comm, 1 - comm.rank), tr.workspace(comm, comm.rank)
    their_flag, my_flag = theirs.to(tl.pointer_type(tl.int64)) + lane, mine.to(tl.pointer_type(tl.int64)) + lane
    x = tl.load(x_ptr + offsets, mask=offsets < n) if FAULT == "mask on every tile" else tl.load(x_ptr + offsets)
    if FAULT == "no alignment hint":
        theirs += comm.rank
    if FAULT == "truncating cast":
        x = x.to(tl.float16, fp_downcast_rounding="rtz").to(tl.float32)
    tl.debug_barrier()
    tl.store((theirs + 4096).to(x_ptr.dtype) + offsets, x)
    if FAULT != "no barrier before":
        tl.debug_barrier()
    if FAULT == "exchange as signal":
        tl.atomic_xchg(their_flag, 1, mask=lane == 0, sem="release", scope="sys")
    elif FAULT == "relaxed signal" or FAULT == "gpu signal":
        tl.inline_asm_elementwise(
            RELAXED_STORE if FAULT == "relaxed signal" else GPU_STORE,
            "=r,l,l,r",
            [their_flag.to(tl.int64), lane.to(tl.int64), (lane == 0).to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        store_release(their_flag, 1, lane == 0)

    if FAULT == "volatile wait":
        while tl.max(tl.load(my_flag, mask=lane == 0, other=0, volatile=True)) == 0:
            pass
    elif FAULT == "plain wait":
        while tl.max(tl.load(my_flag)) == 0:
            pass
    elif FAULT == "gpu wait":
        while tl.atomic_add(mine.to(tl.pointer_type(tl.int32)), 0, sem="acquire", scope="gpu") == 0:
            pass
    elif FAULT == "vector atomic wait":
        while tl.max(tl.atomic_add(my_flag, 0, mask=lane == 0, sem="acquire", scope="sys")) == 0:
            pass
    else:
        load_acquire(my_flag, lane == 0)
    if FAULT != "no barrier after":
        tl.debug_barrier()
    tl.store(x_ptr + offsets, x + tl.load((mine + 4096).to(x_ptr.dtype) + offsets))
    tl.debug_barrier()


RELAXED_STORE = tl.constexpr(STORE_ASM.format(order="relaxed", scope="sys"))
GPU_STORE = tl.constexpr(STORE_ASM.format(order="release", scope="gpu"))
BROKEN = {
    "none": None,
    "huge tile": "spills",
    "mask on every tile": "width",
    "no alignment hint": "width",
    "truncating cast": "fp16_detour",
    "relaxed signal": "signal_order",
    "gpu signal": "signal_order",
    "no barrier before": "signal_barrier",
    "volatile wait": "wait_order",
    "gpu wait": "wait_order",
    "plain wait": "wait_order",
    "no barrier after": "wait_barrier",
    "exchange as signal": "peer_update",
    "vector atomic wait": "peer_update",
}


def test_every_rule_has_a_broken_kernel():
    assert set(BROKEN.values()) == {None, *RULES}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_kernel_fails_its_rule_and_no_other(fault):
    report = tr.audit_kernel(exchange_kernel, torch.zeros(4), 1001, fault, architectures=[90])
    assert {violation.rule for violation in report.violations} == {BROKEN[fault]} - {None}, report
    if BROKEN[fault] not in (None, "spills"):
        assert "test_audit.py:" in repr(report)


@triton.jit
def native_e4m3_kernel(x_ptr, out_ptr):
    offsets = tl.arange(0, 2048)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets).to(tl.float8e4nv))


def test_tritons_own_detour_through_fp16_is_found():
    """Only the compiled code shows it: the source is the same for both architectures."""
    out = torch.zeros(16, dtype=torch.float8_e4m3fn)
    ada, hopper = tr.audit_kernel(native_e4m3_kernel, torch.zeros(4), out, architectures=[89, 90]).kernels
    assert not hopper.violations
    if triton.__version__.startswith(("3.6", "3.7")):
        assert [violation.rule for violation in ada.violations] == ["fp16_detour"]
