"""Each fault that is planted in the shipped kernels is reported for the right reason."""

import dataclasses
import re
import threading

import pytest
import torch
import triton
import triton.language as tl
from planted_faults import no_barrier, plant

import thinreduce as tr
from thinreduce.experiments.harness.checked_calls import overlapped_calls
from thinreduce.kernels import chunks, signalling, stages
from thinreduce.kernels.all_reduce import two_shot
from thinreduce.kernels.chunks import slot
from thinreduce.kernels.fused import gather_gemm, gemm_reduce
from thinreduce.kernels.signalling import signal, wait
from thinreduce.kernels.workspace_layout import CHANNELS, COUNT_BITS, FLAGS, MAX_RANKS
from thinreduce.toolchain.intrinsics import load_acquire, thread_ids


@triton.jit
def no_wait(comm, count):
    return comm.ok


@triton.jit
def wait_for_less(comm, count, peers=-1, program=None):
    return wait(comm, max(count - 1, 1), 0, peers, program)


@triton.jit
def wait_for_program_zero(comm, count, peers, program):
    return wait(comm, count, 0, peers, 0)


@triton.jit
def wait_for_exactly(comm, count):
    peer = thread_ids(MAX_RANKS)
    flag_ptr, exists = (
        comm.call.local_ptr + FLAGS + tl.program_id(0) * CHANNELS * MAX_RANKS + peer,
        peer < comm.world_size,
    )
    while tl.max(exists & (load_acquire(flag_ptr, exists) != (comm.number << COUNT_BITS) + count)) != 0:
        pass
    return wait(comm, count)


@triton.jit
def wait_then_signal(comm, count):
    ok = wait(comm, count)
    signal(comm, count + 1)
    return ok


@triton.jit
def signal_only_once(comm, count):
    if count == 1:
        signal(comm, count)


@triton.jit
def slot_of_program_zero(comm, cut, host, ring, chunk, place, WIRE: tl.constexpr):
    return slot(comm, cut, host, ring, chunk, place - tl.program_id(0) * comm.world_size, WIRE)


@triton.jit
def slot_far_away(comm, cut, host, ring, chunk, place, WIRE: tl.constexpr):
    return slot(comm, cut, host, ring, chunk, place, WIRE) + 2**40


@triton.jit
def store_unmasked(pointers, values, mask):
    tl.store(pointers, values)


def storing(extra):
    @triton.jit
    def store(pointers, values, mask):
        tl.store(pointers, values + EXTRA, mask)

    EXTRA = tl.constexpr(extra)
    return store


def signal_as(order, scope):
    @triton.jit
    def store(word_ptr, value, mask):
        tl.atomic_xchg(word_ptr, value, mask, sem=ORDER, scope=SCOPE)

    ORDER, SCOPE = tl.constexpr(order), tl.constexpr(scope)
    return {"store_release": store}


def poll_as(order, scope):
    @triton.jit
    def load(word_ptr, mask):
        return tl.atomic_add(word_ptr, 0, mask, sem=ORDER, scope=SCOPE)

    ORDER, SCOPE = tl.constexpr(order), tl.constexpr(scope)
    return {"load_acquire": load}


NO_BARRIER, TWO_SLOTS = {"debug_barrier": no_barrier}, {"RING_SLOTS": tl.constexpr(2)}
# Name: where the fault is planted, what it replaces, its kind, and what the report must mention.
BROKEN = {
    "no wait": (two_shot, {"wait": no_wait}, "race", ["writes", "reads", "workspace"]),
    "a wait for too little": (two_shot, {"wait": wait_for_less}, "race", ["load_packet"]),
    "a store after the release": (
        *(two_shot, {"wait": wait_then_signal, "signal": signal_only_once}),
        *("race", ["reduce(", "gather("]),
    ),
    "a slot reused without its acknowledgement": (chunks, TWO_SLOTS, "race", ["store_packet", "load_packet"]),
    "programs that share slots": (two_shot, {"slot": slot_of_program_zero}, "race", ["program 0", "program 1"]),
    "regions that overlap when the config changes, as calls never switch halves": (
        *(signalling.begin_call, {"store": storing(1)}),
        *("race", ["scatter(", "gather("]),
    ),
    "a counter frozen as if it came from the host": (
        signalling.begin_call,
        {"store": storing(-1)},
        "race",
        ["launch 2"],
    ),
    "a relaxed signal": (signal, signal_as("relaxed", "sys"), "relaxed", ["store_packet"]),
    "a relaxed wait": (signalling.poll, poll_as("relaxed", "sys"), "relaxed", ["load_packet"]),
    "a signal at gpu scope": (signal, signal_as("release", "gpu"), "scope", ["the flag from"]),
    "a wait at gpu scope": (signalling.poll, poll_as("acquire", "gpu"), "scope", ["acquire, gpu scope"]),
    "no barrier before the release": (signal, NO_BARRIER, "barrier_before_release", ["store_packet"]),
    "no barrier after the acquire": (signalling.poll, NO_BARRIER, "barrier_after_acquire", ["load_packet"]),
    "no barrier before the counter is overwritten": (
        *(signalling.begin_call, NO_BARRIER),
        *("barrier_in_program", ["the call counters", "tl.load(", "tl.store("]),
    ),
    "a signal that is never sent": (
        *(two_shot, {"signal": signal_only_once}),
        *("deadlock", ["wait(", "rank 0, program", "the flag from rank 1 on channel 0 at count"]),
    ),
    "a tail without its mask": (stages, {"store": store_unmasked}, "out_of_bounds", ["out_ptr has", "gather("]),
    "slots past the end of the workspace": (two_shot, {"slot": slot_far_away}, "out_of_bounds", ["store_packet"]),
    "a read of the wrong ring": (two_shot.gather, {"SUMS": tl.constexpr(30)}, "unwritten", ["nobody wrote", "gather("]),
}
BROKEN_GEMMS = {
    "a sum of tiles that may not have arrived": (gemm_reduce, {"wait": no_wait}),
    "a tile's slot reused too soon": (gemm_reduce, {"RING_SLOTS": tl.constexpr(1)}),
    "rows multiplied before they are decoded": (gather_gemm, {"wait": wait_for_less}),
    "a wait for the wrong mover": (gather_gemm, {"wait": wait_for_program_zero}),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", BROKEN_GEMMS)
def test_a_broken_fused_gemm_is_reported(monkeypatch, name):
    module, faults = BROKEN_GEMMS[name]
    plant(monkeypatch, module, **faults)
    with pytest.raises(tr.RaceError, match=module.__file__):
        for seed in range(4):
            tr.check(overlapped_calls, 2, tr.CommConfig("int8"), seed)


def back_to_back(comm):
    """The same call twice, as in a graph, with rings that wrap, and then calls that lay the workspace out anew."""
    for length, piece_tiles, num_sm in [(60_001, 1, 2), (60_001, 1, 2), (4096, 1, 1), (80_000, 4, 2), (9000, 1, 1)] * 2:
        config = dataclasses.replace(comm.config, chunk_bytes=piece_tiles * 8192, num_sm=num_sm)
        comm.all_reduce(torch.ones(length, dtype=torch.bfloat16), config=config)


@pytest.mark.integration
def test_an_unchanged_copy_is_clean(monkeypatch):
    config = tr.CommConfig("int8", plant(monkeypatch, two_shot))
    for seed in range(3):
        tr.check(back_to_back, 2, config, seed)


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.integration
def test_a_broken_protocol_is_reported_for_the_right_reason(monkeypatch, name):
    within, faults, kind, mentions = BROKEN[name]
    config = tr.CommConfig("int8", plant(monkeypatch, within, **faults))
    for seed in (0, 2, 4):
        with pytest.raises(tr.DeadlockError if kind == "deadlock" else tr.RaceError) as caught:
            tr.check(back_to_back, 2, config, seed)
        assert caught.value.kind == kind and all(text in str(caught.value) for text in mentions), caught.value
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank-")]


def test_a_race_names_both_accesses_and_replays_from_its_seed(monkeypatch):
    config, reports = tr.CommConfig("int8", plant(monkeypatch, chunks, **TWO_SLOTS)), []
    for seed in (0, 1, 2, 3) * 2:
        with pytest.raises(tr.RaceError) as caught:
            tr.check(back_to_back, 2, config, seed)
        assert caught.value.seed == seed
        reports.append(caught.value.args[0])
    assert reports[:4] == reports[4:] and len(set(reports)) > 1
    assert re.search(r"rank \d's workspace, bytes \d+ to \d+", reports[0])
    assert (
        len(re.findall(r"rank \d, program \d of launch \d+ \(two_shot_kernel\) \w+\n.*packets.py:\d+", reports[0])) == 2
    )


def test_a_wait_for_an_exact_count_deadlocks_when_a_peer_runs_ahead(monkeypatch):
    algorithm = plant(monkeypatch, two_shot, wait=wait_for_exactly)
    for seed in (1, 3, 5):
        with pytest.raises(tr.DeadlockError):
            tr.check(back_to_back, 2, tr.CommConfig("int8", algorithm), seed)


def test_programs_that_cannot_all_be_resident_deadlock():
    config = tr.CommConfig(codec="int8")
    tr.check(back_to_back, 2, config, resident_programs=2)
    with pytest.raises(tr.DeadlockError, match=r"rank \d cannot start program\(s\) \d: 1 fit at once"):
        tr.check(back_to_back, 2, config, resident_programs=1)
