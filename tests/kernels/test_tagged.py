"""The all-reduces in tagged words keep every promise of the others, and nothing can fake a word's arrival."""

import threading
import time

import pytest
import torch
import triton
import triton.language as tl
from helpers import FLOATS, all_reduce, assert_same_bits, outcome_of, random_inputs, skip_to_call

import thinreduce as tr
from thinreduce.kernels import workspace_layout as layout
from thinreduce.parallel.communicator import dispatcher_of

INT8 = tr.CommConfig("int8", "low_latency")
each_algorithm = pytest.mark.parametrize("algorithm", [name for name, each in tr.ALGORITHMS.items() if each.tagged])
CALLS_PER_TAG = 2**layout.TAG_CALL_BITS.value


def workspace_of(comm):
    return dispatcher_of(comm).transport.memory.workspaces[comm.rank]


@each_algorithm
@pytest.mark.parametrize(
    "codec",
    [each if each in ("int8", "none") else pytest.param(each, marks=pytest.mark.integration) for each in tr.CODECS],
)
def test_it_has_the_two_shots_bits(device, algorithm, codec):
    index = list(tr.CODECS).index(codec)
    dtype, op = (torch.bfloat16, "sum") if codec == "int8" else (FLOATS[index % 3], "avg")
    for world_size, numel in [(2, 0), (3, 5), (2, 1024), (9, 20_001)]:
        inputs = random_inputs(world_size, numel, dtype)
        inputs[0][3:4] = torch.inf
        found = all_reduce(inputs, tr.CommConfig(codec, algorithm, num_sm=3), op, device)
        assert_same_bits(found, tr.reference_all_reduce(inputs, tr.CommConfig(codec, "two_shot"), op))


@pytest.mark.parametrize("programs", [1, 2, 3, 4, 6, 7])
def test_any_number_of_programs_shares_the_lanes_without_a_race(programs):
    """Each lane takes several steps, and the last shard is short."""
    inputs, config = random_inputs(3, 19_000), tr.CommConfig("int8", "two_shot_tagged", num_sm=programs)

    def rank(comm):
        x = inputs[comm.rank].clone()
        return comm.all_reduce(x, out=x), comm.explain(x).config.num_sm

    for result, used in tr.check(rank, 3, config, seed=programs):
        assert_same_bits(result, tr.reference_all_reduce(inputs, config))
        assert used == (programs if programs < 3 else programs // 3 * 3)


@each_algorithm
def test_a_message_may_have_more_steps_than_a_tag_can_count(device, algorithm):
    numel = 2 * 1024 * (2**layout.TAG_COUNT_BITS.value + 5)
    config = tr.CommConfig("int8", algorithm, num_sm=2, chunk_bytes=1)
    all_reduce(random_inputs(2, numel), config, device=device)


@triton.jit
def forge_kernel(comm, word, WORDS: tl.constexpr):
    for start in range(0, WORDS, 1024):
        tl.store(tr.workspace(comm, comm.rank).to(tl.pointer_type(tl.int64)) + start + tl.arange(0, 1024), word)


@pytest.mark.integration
def test_no_payload_can_fake_an_arrival(device):
    """Rank 0 waits for a late peer, after earlier calls have left the awaited tag wherever data can go."""
    tag = -(2**31) | 4 << layout.TAG_COUNT_BITS.value  # That of call 4's first step.
    config = tr.CommConfig("none", "low_latency")
    forged = torch.full((2048,), tag, dtype=torch.int32).view(torch.float32)
    inputs = random_inputs(2, 2048, torch.float32)

    def rank(comm):
        for _ in range(2):
            comm.launch(forge_kernel, 1, tag << 32 | 7, 1 << 16)
        for _ in range(2):
            comm.all_reduce(forged.to(device))
        comm.prepare(x := inputs[comm.rank].to(device))
        return late(comm, x)

    for result in tr.run_ranks(rank, 2, device, config):
        assert_same_bits(result, inputs[0] + inputs[1])


def late(comm, x):
    """Rank 1 seems to have begun the call, so that only the tagged words hold rank 0 back."""
    if comm.rank == 0 and not x.is_cuda:
        threading.Thread(target=echo_signature, args=(workspace_of(comm),), daemon=True).start()
    time.sleep(0.3 * comm.rank)
    return comm.all_reduce(x)


def echo_signature(words):
    time.sleep(0.05)
    start = layout.MAILBOXES.value + (int(words[0]) - 1) % 2 * layout.SIGNATURE_WORDS.value
    signature = slice(start, start + layout.SIGNATURE_WORDS.value)
    words[layout.MAILBOX_WORDS.value :][signature] = words[signature]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("is_cleared", [True, False])
def test_a_wrapped_tag_cannot_fake_an_arrival(device, first, is_cleared):
    """Skipping the calls that clear the words shows that this test would notice their absence."""
    if device != "cpu" and not is_cleared:
        pytest.skip("only a CPU's mailbox can be written while the kernel runs")
    old, new = (torch.full((2, 1024), value, dtype=torch.bfloat16, device=device) for value in (1.0, 8.0))

    def rank(comm):
        skip_to_call(comm, first)
        comm.all_reduce(old[comm.rank])
        if is_cleared:
            skip_to_call(comm, layout.CLEARING_PERIOD.value - 2)
            comm.barrier()
            comm.barrier()
        skip_to_call(comm, CALLS_PER_TAG + first)
        return late(comm, new[comm.rank]).unique().tolist()

    assert tr.run_ranks(rank, 2, device, INT8)[0] == ([16] if is_cleared else [9])


@each_algorithm
@pytest.mark.parametrize("other", ["two_shot", "one_shot", "low_latency", "two_shot_tagged"])
def test_a_mismatch_is_an_error_whatever_the_peer_chose(device, algorithm, other):
    def rank(comm):
        x = torch.ones(4096 + comm.rank * 8 * (other == algorithm), dtype=torch.bfloat16, device=device)
        config = tr.CommConfig("int8", other if comm.rank else algorithm)
        error = outcome_of(lambda: (comm.all_reduce(x, out=x, config=config), comm.synchronize()))
        return type(error), bool(x.isnan().all())

    assert tr.run_ranks(rank, 2, device) == [(tr.CallMismatchError, True)] * 2


@each_algorithm
@pytest.mark.parametrize("ending", [tr.CommTimeoutError, tr.CommAbortedError])
def test_an_absent_peer_ends_the_call(algorithm, ending):
    def rank(comm):
        x = torch.ones(9000, dtype=torch.bfloat16)
        comm.all_reduce(x)
        if comm.rank == 2:
            time.sleep(0.6)
            return comm.abort()
        config = tr.CommConfig("int8", algorithm, num_sm=3, timeout_s=0.1 if ending is tr.CommTimeoutError else 60)
        error = outcome_of(lambda: comm.all_reduce(x, out=x, config=config))
        return type(error), getattr(error, "ranks", (2,)), bool(x.isnan().all())

    assert tr.run_ranks(rank, 3, config=tr.CommConfig("int8", algorithm))[:2] == [(ending, (2,), True)] * 2


@pytest.mark.smoke
@each_algorithm
def test_replays_of_one_launch_see_new_input(device, algorithm):
    def rank(comm):
        x = torch.empty(5000, dtype=torch.bfloat16, device=device)
        return [comm.all_reduce(x.fill_(call), out=x).unique().tolist() for call in range(40)]

    assert tr.run_ranks(rank, 2, device, tr.CommConfig("int8", algorithm)) == [[[2 * call] for call in range(40)]] * 2


@each_algorithm
def test_over_a_process_group_the_bits_are_the_same(algorithm):
    all_reduce(random_inputs(2, 5000), tr.CommConfig("int8", algorithm, "process_group"))
