"""The order of the samples, and which of them count."""

import functools
import itertools
import threading

import numpy as np
import pytest

import thinreduce as tr
from thinreduce.experiments.harness import timer
from thinreduce.experiments.harness.timer import Timed, Timing, time_round_robin


def test_each_round_has_a_new_order_that_all_ranks_share():
    def order(comm):
        ran = []
        time_round_robin(comm, [Timed(functools.partial(ran.append, each)) for each in "abc"], None, 30, warmup=0)
        return ["".join(ran[at : at + 3]) for at in range(0, len(ran), 3)]

    first, second = tr.run_ranks(order, 2, device="cpu")
    assert first == second and len(first) == 30
    assert set(first) == set(map("".join, itertools.permutations("abc")))


def test_a_sample_is_dropped_on_all_ranks_if_one_was_preempted(monkeypatch):
    own = threading.local()
    monkeypatch.setattr(timer, "_preemptions", lambda: own.preemptions)

    def timings(comm):
        own.preemptions, samples = 0, itertools.count(-1)

        def disturbed():
            own.preemptions += next(samples) == 2 + comm.rank

        found = time_round_robin(comm, [Timed(disturbed), Timed(lambda: None)], None, 6, warmup=1)
        return [(np.flatnonzero(~each.kept).tolist(), each.cells()["iterations"]) for each in found]

    assert tr.run_ranks(timings, 2, device="cpu") == [[([2, 3], 4), ([], 6)]] * 2


@pytest.mark.parametrize(
    ("preempted", "kept", "median"),
    [(range(0), 21, 10), (range(10), 11, 15), (range(6, 21), 6, 2.5), (range(5, 21), 21, 10), (range(21), 21, 10)],
)
def test_only_preemption_drops_a_sample_and_only_while_enough_remain(preempted, kept, median):
    timing = Timing(np.arange(21.0)[None], np.isin(np.arange(21), preempted))
    assert (timing.cells()["iterations"], timing.median_us) == (kept, median)
