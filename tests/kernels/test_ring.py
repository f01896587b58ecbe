"""The ring in examples/, as an algorithm whose bits depend on the cut into shards."""

import dataclasses
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, random_inputs

import thinreduce as tr
from thinreduce.experiments.cli.flags import algorithm_flag

RING = algorithm_flag(f"{Path(tr.__file__).parent}/examples/ring.py:RING")


@pytest.mark.integration
def test_a_reference_gets_the_shards_that_the_kernel_cut():
    def rank(comm):
        for length, chunk_bytes in ((10_000, None), (10_000, 3072), (700, None)):
            inputs, config = random_inputs(3, length), tr.CommConfig("int8", RING, chunk_bytes=chunk_bytes)
            result, shards = comm.all_reduce(inputs[comm.rank], config=config), comm.explain(inputs[0], config).shards
            assert_same_bits(result, tr.reference_all_reduce(inputs, config))
            assert_same_bits(result, tr.reference_all_reduce(inputs, tr.CommConfig("int8", RING), shards=shards))
            yield [shard.stop for shard in shards]

    stops = tr.run_ranks(lambda comm: list(rank(comm)), 3, config=tr.CommConfig(timeout_s=60))[0]
    assert stops == [[4096, 8192, 10_000], [3584, 7168, 10_000], [700] * 3]


def test_what_a_reference_cannot_answer_raises():
    inputs, config = random_inputs(2, (4, 64)), tr.CommConfig("int8", RING)
    with pytest.raises(ValueError, match="cover the inputs' 256 elements"):
        tr.reference_all_reduce(inputs, config, shards=[slice(0, 128)])
    with pytest.raises(ValueError, match="each program of this call cuts its own"):
        tr.reference_all_reduce_rmsnorm(inputs, inputs[0], torch.ones(64), config=config)
    with pytest.raises(ValueError, match="has no `reference`"):
        tr.reference_all_reduce(inputs, tr.CommConfig("int8", dataclasses.replace(RING, reference=None)))
