"""Every row goes to exactly one program, after all programs have written, however few of them are resident."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr
from thinreduce.kernels.fused.row_sharing import share_rows

PROGRAMS = 5


@triton.jit
def add_up_kernel(comm, cells_ptr, rows_ptr, takers_ptr, rows, patience_ns):
    tl.store(cells_ptr + tl.program_id(0), 1)
    first, step = share_rows(comm, rows, patience_ns)
    for row in range(first, rows, step):
        total = tl.sum(tl.load(cells_ptr + tl.arange(0, 8)))
        tl.atomic_add(rows_ptr + row, total, sem="relaxed", scope="gpu")
        tl.store(takers_ptr + row, tl.program_id(0))


def takers_in_each_call(patience_ns):
    def rank(comm):
        counts = []
        for rows in (7, 2, 0, 7):
            cells, totals, takers = torch.zeros(3, 8, dtype=torch.int32)
            comm.launch(add_up_kernel, PROGRAMS, cells, totals, takers, rows, patience_ns)
            assert totals.tolist() == [PROGRAMS] * rows + [0] * (8 - rows)
            counts.append(len(takers[:rows].unique()))
        return counts

    return rank


def test_resident_programs_share_the_rows():
    assert tr.check(takers_in_each_call(1_000_000), 2) == [[PROGRAMS, 2, 0, PROGRAMS]] * 2


@pytest.mark.parametrize("resident", [1, 2])
def test_otherwise_the_last_takes_them_all(resident):
    for counts in tr.check(takers_in_each_call(300), 2, resident_programs=resident):
        assert counts[0] == counts[3] == 1


@pytest.mark.parametrize("patience_ns", [0, 300])
@pytest.mark.parametrize("tool", [tr.check, pytest.param(tr.emulate, marks=pytest.mark.integration)])
def test_giving_up_may_cross_with_the_last_arrival(tool, patience_ns):
    for seed in range(6):
        for counts in tool(takers_in_each_call(patience_ns), 2, seed=seed):
            assert counts[0] in (1, PROGRAMS)
