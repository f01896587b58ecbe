"""An algorithm that is built from the stages gets every feature, and any other is told what it lacks."""

import dataclasses
import pickle

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_same_bits, random_inputs
from research_codecs import DITHERED

import thinreduce as tr
from thinreduce.examples.ring import RING
from thinreduce.experiments.harness.by_value import ByValue
from thinreduce.kernels.chunks import MOST_PIECE_TILES, Cut, batch_of, count_tiles, cut_message
from thinreduce.kernels.signalling import Comm
from thinreduce.kernels.stages import for_gather, load_tile, store_tile

SCALES = 2.0 ** (torch.arange(1000) % 7 - 3)


def all_reduce(inputs, config, op="sum", **options):
    return tr.run_ranks(lambda comm: comm.all_reduce(inputs[comm.rank], op, **options), len(inputs), config=config)


@pytest.mark.parametrize(("codec", "gather_codec"), [(DITHERED, "int6"), ("int8_hadamard", DITHERED)], ids=str)
@pytest.mark.integration
@pytest.mark.every_case
def test_the_ring_has_every_feature(codec, gather_codec):
    inputs, config = random_inputs(3, (11, 1000)), tr.CommConfig(codec, RING, gather_codec=gather_codec)
    for result in all_reduce(inputs, config, "avg", channel_scales=SCALES):
        assert_same_bits(result, tr.reference_all_reduce(inputs, config, "avg", channel_scales=SCALES))


@triton.jit
def raw_load_kernel(comm, x_ptr, out_ptr, message, AVERAGE: tl.constexpr, WIRE: tl.constexpr):
    values = tl.reshape(tl.load(x_ptr + tl.arange(0, WIRE.TILE)), (WIRE.ROWS, WIRE.GROUP))
    store_tile(out_ptr, cut_message(message, 1, WIRE), 0, values, WIRE.GATHER)


@triton.jit
def one_codec_kernel(comm, x_ptr, out_ptr, message, AVERAGE: tl.constexpr, WIRE: tl.constexpr):
    cut = cut_message(message, 1, WIRE)
    store_tile(out_ptr, cut, 0, for_gather(load_tile(x_ptr, cut, 0, WIRE), WIRE), WIRE)


def test_a_kernel_that_bypasses_the_stages_cannot_take_their_features():
    inputs, raw = random_inputs(2, (11, 1000)), dataclasses.replace(RING, kernel=raw_load_kernel)
    with pytest.raises(ValueError, match=r"channel_scales needs .* never reaches load_tile\b"):
        all_reduce(inputs, tr.CommConfig("int8", raw), channel_scales=SCALES)
    with pytest.raises(ValueError, match=r"gather_codec needs .* never reaches load_tile or for_gather"):
        all_reduce(inputs, tr.CommConfig("int8", raw, gather_codec="int4"))
    with pytest.raises(ValueError, match=r"the rotation of int4 needs .* never reaches load_tile"):
        all_reduce(inputs, tr.CommConfig("int4", raw))


def test_a_new_kernel_has_only_the_twins_that_it_is_given():
    old = tr.ALGORITHMS["two_shot"]
    renamed = dataclasses.replace(old, name="copy")
    new = dataclasses.replace(renamed, kernel=one_codec_kernel)
    asked = dataclasses.replace(old, kernel=one_codec_kernel, reference=old.reference)
    sent = dataclasses.replace(pickle.loads(pickle.dumps(ByValue(asked))), slots=9)
    dropped = dataclasses.replace(dataclasses.replace(old, reference=None), name="copy")
    assert [(bool(each.reference), bool(each.error_bound)) for each in (renamed, new, asked, sent, dropped)] == [
        (True, True),
        (False, False),
        (True, False),
        (True, False),
        (False, True),
    ]


def test_a_kernel_cannot_ignore_the_gather_codec():
    config = tr.CommConfig("int8", dataclasses.replace(RING, kernel=one_codec_kernel), gather_codec="fp8_e4m3")
    with pytest.raises(triton.CompilationError) as caught:
        all_reduce(random_inputs(2, 100), config)
    assert "must go through for_gather" in caught.value.__notes__[0]


@triton.jit
def batches_kernel(out_ptr, rank, tiles, shard_tiles, piece_tiles, chunk):
    comm, cut = Comm(rank, 0, 0, 0, 0, 0, 0), Cut(0, 0, 0, tiles, shard_tiles, piece_tiles, 0, 1)
    count = count_tiles(cut, chunk)
    for start in range(0, count, 4):
        owners, places, numbers = batch_of(comm, cut, chunk, start, count, 4)
        row_ptr = out_ptr + 3 * (start + tl.arange(0, 4))
        tl.store(row_ptr, owners)
        tl.store(row_ptr + 1, places)
        tl.store(row_ptr + 2, numbers)


@pytest.mark.parametrize(
    ("ranks", "tiles", "piece_tiles"),
    [(2, 1, 1), (3, 17, 2), (5, 6, 1), (8, 57, 3), (16, 16 * MOST_PIECE_TILES - 5, MOST_PIECE_TILES - 1)],
)
def test_batches_visit_each_tile_once_from_the_next_neighbour_on(ranks, tiles, piece_tiles):
    shard_tiles = triton.cdiv(tiles, ranks)
    for rank in (0, ranks - 2, ranks - 1):
        for chunk in range(triton.cdiv(shard_tiles, piece_tiles)):
            found = torch.full((ranks * piece_tiles + 3, 3), -1, dtype=torch.int32)
            tr.launch(batches_kernel, 1, found, rank, tiles, shard_tiles, piece_tiles, chunk)
            places = torch.arange(min(piece_tiles, shard_tiles - chunk * piece_tiles))
            owners, places = torch.cartesian_prod((torch.arange(ranks) + rank + 1) % ranks, places).T
            expected = torch.stack([owners, places, owners * shard_tiles + chunk * piece_tiles + places], 1)
            expected = expected[expected[:, 2] < tiles]
            assert torch.equal(found[: len(expected)].long(), expected)
            spare = found[len(expected) : triton.cdiv(len(expected), 4) * 4]
            assert (spare[:, 2] >= tiles).all() and (spare[:, :2] == expected[-1, :2]).all()
