"""The GEMMs that are fused with a collective. Small integers multiply exactly in any order, so the bits must match."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_same_bits, outcome_of

import thinreduce as tr
from thinreduce.kernels.launch.collectives import ALL_GATHER, REDUCE_SCATTER
from thinreduce.parallel.communicator import matmul

INT8 = tr.CommConfig("int8")


def factors(ranks, shape, columns, dtype=torch.float32, transposed=True):
    a, b = torch.randint(-8, 9, (ranks, *shape)), torch.randint(-8, 9, (ranks, columns, shape[-1]))
    return a.to(dtype), b.to(dtype).mT if transposed else b.to(dtype).mT.contiguous()


def exact_product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def assert_matches_reference(a, b, config, device="cpu"):
    """Returns the plan."""
    placed, expected = (a.to(device), b.to(device)), tr.reference_matmul_all_reduce(a, b, config)

    def rank(comm):
        y = comm.matmul_all_reduce(placed[0][comm.rank], placed[1][comm.rank])
        return y, comm.explain(y, collective="matmul_all_reduce")

    for y, plan in tr.run_ranks(rank, len(a), device, config):  # noqa: B007
        assert_same_bits(y, expected)
    return plan


@pytest.mark.parametrize(
    ("ranks", "shape", "columns", "num_sm"),
    [
        (2, (700, 64), 256, 1),
        (3, (2, 65, 80), 384, 2),
        (5, (70, 48), 128, 3),
        (2, (1, 32), 128, 4),
        (2, (0, 16), 128, 1),
    ],
)
def test_it_has_the_bits_of_a_gemm_and_then_an_all_reduce(ranks, shape, columns, num_sm, device):
    plan = assert_matches_reference(*factors(ranks, shape, columns), replace(INT8, num_sm=num_sm), device)
    assert "sent from the epilogue" in repr(plan)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("codec", "dtype", "columns"),
    [("fp8_e4m3", torch.bfloat16, 256), ("int4", torch.float16, 160), ("none", torch.bfloat16, 77)],
)
def test_other_codecs_dtypes_and_ragged_edges(codec, dtype, columns, device):
    a, b = factors(3, (67, 45), columns, dtype, transposed=False)
    assert "sent from the epilogue" in repr(assert_matches_reference(a, b, tr.CommConfig(codec), device))


# Over 32 rows of a 16-bit dtype take the 64-row tile, whose layout spreads a narrow codec's packing over threads.
@pytest.mark.smoke
@pytest.mark.integration
@pytest.mark.parametrize("codec", ["int4", "int6", "fp8_e4m3"])
def test_tall_bf16_tiles_are_all_reduced(codec, device):
    plan = assert_matches_reference(*factors(2, (136, 64), 256, torch.bfloat16), tr.CommConfig(codec), device)
    assert "one tile of the product, 64 by" in repr(plan)


@pytest.mark.integration
@pytest.mark.parametrize("codec", ["int4", "int6"])
def test_tall_bf16_tiles_are_reduce_scattered(codec, device):
    (a, b), config = factors(2, (136, 64), 256, torch.bfloat16), tr.CommConfig(codec)
    placed, expected = (a.to(device), b.to(device)), tr.reference_reduce_scatter(exact_product(a, b), config)

    def rank(comm):
        return matmul(comm, REDUCE_SCATTER, placed[0][comm.rank], placed[1][comm.rank], None)

    for y, shard in zip(tr.run_ranks(rank, 2, device, config), expected, strict=True):
        assert_same_bits(y, shard)


@pytest.mark.integration
@pytest.mark.parametrize("codec", ["int4", "int6"])
def test_tall_bf16_shards_are_gathered_and_multiplied(codec, device):
    a, config = torch.randn(2, 68, 128).bfloat16(), tr.CommConfig(codec)
    b = torch.eye(128)[torch.randperm(128)].bfloat16()  # Dequantized values are no integers, so each sum has one term.
    placed, expected = (a.to(device), b.to(device)), tr.reference_all_gather(a, config)

    def rank(comm):
        return matmul(comm, ALL_GATHER, placed[0][comm.rank], placed[1], None)

    for y, gathered in tr.run_ranks(rank, 2, device, config):
        assert_same_bits(gathered, expected)
        assert torch.equal(y.cpu(), exact_product(expected, b))


@pytest.mark.parametrize(
    ("ranks", "columns", "fields", "reason"),
    [
        (2, 100, {}, "group_size 128"),
        (2, 128, {"transport": "process_group"}, "symmetric memory"),
        (1, 128, {}, "one rank"),
    ],
)
def test_where_it_cannot_fuse_it_says_why_and_the_bits_stay(ranks, columns, fields, reason):
    plan = assert_matches_reference(*factors(ranks, (9, 32), columns), replace(INT8, **fields))
    assert "not fused" in plan.reasons[0] and reason in plan.reasons[0]


def test_real_values_agree_between_ranks_and_lie_within_the_bound(device):
    a, b = torch.randn(4, 100, 96), torch.randn(4, 256, 96).mT
    placed = a.to(device), b.to(device)
    results = tr.run_ranks(lambda comm: comm.matmul_all_reduce(*(x[comm.rank] for x in placed)), 4, device, INT8)
    rounding = 96 * 2**-24 * (a.abs() @ b.abs()).sum(0)
    for y in results:
        assert_same_bits(y, results[0])
        assert ((y.cpu() - (a.double() @ b.double()).sum(0)).abs() <= tr.error_bound(a @ b, INT8) + rounding).all()


def test_a_nan_spoils_only_its_own_row():
    a, b = factors(2, (70, 32), 256)
    a[1, 66, 3] = torch.nan
    y = tr.run_ranks(lambda comm: comm.matmul_all_reduce(a[comm.rank], b[comm.rank]), 2, config=INT8)[0]
    assert y[66].isnan().all() and y.isnan().sum() == 256


def test_products_of_one_size_but_two_shapes_are_a_mismatch_and_leave_no_result():
    def rank(comm):
        a, b = factors(1, (128 << comm.rank, 32), 256 >> comm.rank)
        work = comm.matmul_all_reduce(a[0], b[0], async_op=True)
        return outcome_of(work.wait), work._result

    for error, y in tr.run_ranks(rank, 2, config=INT8):
        assert isinstance(error, tr.CallMismatchError) and y.isnan().all()


@pytest.mark.parametrize("b", [torch.ones(5, 4), torch.ones(4), torch.ones(4, 4).half(), None], ids=repr)
def test_factors_that_do_not_fit_are_refused(b):
    for error in tr.run_ranks(lambda comm: outcome_of(lambda: comm.matmul_all_reduce(torch.ones(2, 4), b)), 2):
        assert isinstance(error, ValueError | TypeError) and "b " in str(error)
