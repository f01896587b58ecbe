"""What the cache of bound calls must tell apart, and how little a warm call does."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, random_inputs

import thinreduce as tr

INT8 = tr.CommConfig("int8")


def test_a_warm_call_crosses_five_files():
    def rank(comm):
        x, files = torch.ones(1024).bfloat16(), set()
        comm.all_reduce(x, out=x)
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        comm.all_reduce(x, out=x)
        sys.setprofile(None)
        return {file.stem for file in files - {Path(__file__)} if file.is_relative_to(Path(tr.__file__).parent)}

    assert tr.run_ranks(rank, 2, config=INT8)[0] == {
        "communicator",
        "dispatch",
        "streams",
        "symmetric_memory",
        "executable",
    }


@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
def test_views_that_negate_lazily(transport):
    inputs = random_inputs(2, (2, 128))

    def negated(x):
        return torch._neg_view(-x)

    def rank(comm):
        x = inputs[comm.rank]
        calls = [comm.all_reduce, comm.reduce_scatter, comm.all_gather, lambda x: tr.dequantize(tr.quantize(x, INT8))]
        calls += [lambda x: comm.all_reduce_rmsnorm(x, x, x[0])[0]]
        for call in calls:
            assert_same_bits(call(x), call(negated(x)))
        assert torch.equal(comm.all_reduce(x, out=negated(x)), comm.all_reduce(x))

    tr.run_ranks(rank, 2, config=tr.CommConfig("int8", transport=transport))


@pytest.mark.parametrize("transport", ["symmetric_memory", "process_group"])
@pytest.mark.parametrize("async_op", [False, True])
def test_an_output_from_inference_mode_is_written_on_every_path(transport, async_op):
    inputs = random_inputs(2, (2, 128))

    def rank(comm):
        with torch.inference_mode():
            outs = torch.empty(4, 128).bfloat16(), torch.empty(128, 4).bfloat16().T
        for out in outs:
            comm.all_gather(inputs[comm.rank], out, async_op=async_op)
        comm.synchronize()
        return outs

    for out in tr.run_ranks(rank, 2, config=tr.CommConfig("none", transport=transport))[0]:
        assert_same_bits(out, torch.cat(inputs))


@pytest.mark.parametrize(
    ("strides", "overlaps"), [((1, 1), True), ((3, 1), True), ((0, 1), True), ((2, 3), True), ((5, 4), False)]
)
def test_an_output_that_overlaps_itself_raises_after_a_warm_call(strides, overlaps):
    x, out = torch.arange(16.0).view(4, 4), torch.zeros(40).as_strided((4, 4), strides)

    def rank(comm):
        comm.all_reduce(x, out=torch.empty(4, 4).T)
        return comm.all_reduce(x, out=out)

    if overlaps:
        with pytest.raises(ValueError, match="several elements at one address"):
            tr.run_ranks(rank, 1)
        assert not out.any()
    else:
        assert torch.equal(tr.run_ranks(rank, 1)[0], x)
