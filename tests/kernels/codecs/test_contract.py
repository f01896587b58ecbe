"""What a user's codec can do: any width, named values, a context, and one sentence for each mistake."""

import dataclasses

import pytest
import torch
from helpers import all_reduce, assert_same_bits, import_source, outcome_of, random_inputs
from research_codecs import ASYMMETRIC, DITHERED, EXAMPLES, NVFP4, OUTLIER_RESERVING, STOCHASTIC

import thinreduce as tr
from thinreduce.kernels.reference import reference_permute
from thinreduce.parallel.communicator import permute

SOURCE = """
import torch, triton, triton.language as tl
import thinreduce as tr

@triton.jit
def encode(values):
    return {encoded}

@triton.jit
def decode({parameters}):
    return {decoded}

CODEC = tr.Codec(name="mine", bits={bits}, encode=encode, decode=decode, {fields})
"""
GOOD = {
    "encoded": "values.to(tl.uint8), tl.max(values, 1)",
    "parameters": "codes, scales",
    "decoded": "codes.to(tl.float32)",
    "bits": 8,
    "fields": "",
}


def codec_with(folder, **changes):
    return import_source(folder, "cell", SOURCE.format(**GOOD | changes)).CODEC


def round_trip(x, codec):
    return tr.dequantize(tr.quantize(x, tr.CommConfig(codec)))


@pytest.mark.parametrize("bits", [2, 7])  # The built-in codecs have the other widths.
def test_every_code_of_a_width_arrives_in_that_many_bits(bits, tmp_path, device):
    codec = codec_with(tmp_path, bits=bits, fields="scale_dtype=None")
    x = torch.randint(2**bits, (16384,), device=device).float()
    packed = tr.quantize(x, tr.CommConfig(codec))
    assert packed.nbytes * 8 == bits * len(x) and torch.equal(tr.dequantize(packed), x)
    with pytest.raises(ValueError, match="has no reference"):
        tr.reference_all_reduce([x, x], tr.CommConfig(codec))


def test_negative_codes_wrap_whatever_their_dtype(tmp_path, device):
    codec = codec_with(tmp_path, encoded="values, tl.max(values, 1)", decoded="codes.to(tl.int8).to(tl.float32)")
    x = torch.arange(-128.0, 128.0, device=device)
    assert torch.equal(round_trip(x, codec), x)


def test_parameters_cannot_change_under_a_communicator():
    codec = dataclasses.replace(STOCHASTIC, parameters={"table": (table := torch.zeros(4)), "clip": 1.0})
    table += 1
    codec.parameters["table"].add_(1)
    with pytest.raises(TypeError, match=r"dataclasses\.replace"):
        codec.parameters["clip"] = 0.5
    changed = dataclasses.replace(codec, parameters=codec.parameters | {"clip": 0.5}).parameters
    assert changed["clip"] == 0.5 and not changed["table"].any()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"encoded": "values.to(tl.uint8)"}, r"encode must return \(codes, scales\), and returns 1 value"),
        ({"encoded": "values.to(tl.uint8), tl.max(values, 0)"}, r"scales as a tensor of shape \[8\], not .*\[128\]"),
        ({"encoded": "tl.max(values, 1), tl.max(values, 1)"}, r"codes as a tensor of shape \[8, 128\]"),
        ({"encoded": "values.to(tl.uint8), peak"}, r"encode does not compile.*: .*peak is not defined.*, in `return"),
        ({"encoded": "values, tl.max(tl.reshape(values, (8, 128)), 1)"}, r"compile for a tile of shape \[4, 128\]"),
        ({"encoded": "values.to(tl.float8e4nv), tl.max(values, 1)"}, "codes as integers, not FP8"),
        ({"decoded": "codes.to(tl.float64)"}, "decode must return fp32 values, not fp64"),
        ({"parameters": "codes"}, r"decode must take \(codes, scales\)"),
        ({"decoded": "scales"}, "decode must return values as a tensor of shape"),
        ({"decoded": "codes * scales"}, "decode does not compile.*: .*, in `return codes [*] scales`"),
        ({"fields": "group_values={'low': torch.float16, 'high': torch.float16}"}, r"return \(codes, low, high\)"),
    ],
)
def test_a_broken_contract_is_told_in_one_sentence(changes, complaint, tmp_path):
    with pytest.raises(ValueError, match=complaint) as caught:
        round_trip(torch.ones(5), codec_with(tmp_path, **changes))
    assert "\n" not in str(caught.value) and caught.value.__suppress_context__


@pytest.mark.parametrize(
    "change",
    [
        {"group_values": {"low": torch.float64}},
        {"group_values": {"low": (torch.uint8, 3)}},
        {"parameters": {"seed": 1}},
        {"parameters": {"table": [1, 2]}},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_field_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        dataclasses.replace(STOCHASTIC, **change)


def test_a_reference_that_lacks_the_context_is_told_so():
    codec = dataclasses.replace(STOCHASTIC, reference_encode=lambda values: (values, values[:, 0]))
    with pytest.raises(TypeError, match=r"reference_encode gets \(values, context\)"):
        tr.reference_all_reduce(torch.ones(2, 5), tr.CommConfig(codec))


def test_named_values_can_be_read_from_a_packed_tensor(device):
    x = torch.randn(6, 128)
    packed = tr.quantize(x.to(device), tr.CommConfig(NVFP4))
    _, scales, block_scales = NVFP4.reference_encode(x)
    assert packed.scales is None and list(packed.group_values) == ["scales", "block_scales"]
    assert_same_bits(packed.group_values["scales"], scales)
    assert_same_bits(packed.group_values["block_scales"], block_scales)


@pytest.mark.integration
def test_stochastic_calls_repeat_exactly_and_their_errors_average_out(device):
    inputs, config = random_inputs(2, 20_000, torch.float32), tr.CommConfig(STOCHASTIC)

    def calls(count, config):
        return tr.run_ranks(
            lambda comm: torch.stack([comm.all_reduce(inputs[comm.rank].to(device)) for _ in range(count)]).cpu(),
            2,
            device,
            config,
        )[0]

    results, exact = calls(50, config), inputs[0] + inputs[1]
    assert (results.mean(0) - exact).norm() <= (results - exact).norm(dim=1).min() / 4
    assert_same_bits(calls(3, config), results[:3])
    assert_same_bits(results[49], tr.reference_all_reduce(inputs, config, call=49))
    assert not torch.equal(calls(1, tr.CommConfig(dataclasses.replace(STOCHASTIC, seed=1)))[0], results[0])


def test_ranks_with_other_seeds_get_an_error():
    def rank(comm):
        config = tr.CommConfig(dataclasses.replace(STOCHASTIC, seed=comm.rank))
        return outcome_of(lambda: comm.all_reduce(torch.ones(20_000), config=config))

    assert all(isinstance(each, tr.CallMismatchError) for each in tr.run_ranks(rank, 2))


@pytest.mark.integration
@pytest.mark.parametrize("codec", EXAMPLES, ids=lambda codec: codec.name)
def test_an_example_passes_the_checker_with_its_references_bits(codec):
    inputs, config = random_inputs(3, 30_001), tr.CommConfig(codec, chunk_bytes=1, num_sm=1)
    inputs[0][:300], inputs[1][:300], inputs[2][:300] = 0, 0, 0
    inputs[1][1000], inputs[2][2000] = torch.nan, -torch.inf
    result = tr.check(lambda comm: comm.all_reduce(inputs[comm.rank]), 3, config)[0]
    assert_same_bits(result, tr.reference_all_reduce(inputs, config))
    assert not result[[1000, 2000]].isfinite().any() and not result[:256].any()
    exact = sum(x.float() for x in inputs)[3000:]
    assert (result[3000:] - exact).norm() < 0.25 * exact.norm()


@pytest.mark.integration
def test_each_example_gains_where_its_idea_applies():
    def error(x, codec):
        return (round_trip(x, codec) - x).norm()

    one_sided, plain = torch.rand(256, 128), torch.randn(256, 128)
    spiky = plain.clone()
    spiky[:, 5] *= 100
    assert error(one_sided, ASYMMETRIC) < error(one_sided, "int4") / 2
    # One spike in a group costs next to nothing.
    assert error(spiky, OUTLIER_RESERVING) < 1.2 * error(plain, OUTLIER_RESERVING) < error(spiky, "int6")
    assert error(spiky, NVFP4) < error(spiky, "mxfp4") / 2


@pytest.mark.integration
@pytest.mark.parametrize(
    ("algorithm", "transport"),
    [
        *((name, "auto") for name in tr.ALGORITHMS if name != "two_shot_pcie"),
        *((name, "process_group") for name in ("two_shot", "one_shot", "hierarchical")),
    ],
)
def test_sender_and_receiver_agree_on_the_context(algorithm, transport, device):
    islands = 2 if algorithm == "hierarchical" else None
    config = tr.CommConfig(DITHERED, algorithm, transport, chunk_bytes=16384, num_sm=2, ranks_per_numa=islands)
    if device == "cuda" and transport == "process_group":
        pytest.skip("NCCL cannot join ranks that share a GPU")
    all_reduce(random_inputs(4, (24, 1000)), config, "avg", device)


@pytest.mark.integration
@pytest.mark.parametrize("transport", ["auto", "process_group"])
def test_the_other_collectives_agree_on_the_context(transport):
    x, config = random_inputs(3, (24, 333)), tr.CommConfig(DITHERED, transport=transport, chunk_bytes=8192)

    def rank(comm):
        own = x[comm.rank]
        results = [comm.reduce_scatter(own), comm.all_gather(own)]
        return *results, permute(comm, own, torch.empty_like(own), (1, 2, 0), config).wait()

    for index, (scattered, gathered, passed) in enumerate(tr.run_ranks(rank, 3, config=config)):
        assert_same_bits(scattered, tr.reference_reduce_scatter(x, config)[index])
        assert_same_bits(gathered, tr.reference_all_gather(x, config, call=1))
        assert_same_bits(passed, reference_permute(x, (1, 2, 0), config, call=2)[index])
