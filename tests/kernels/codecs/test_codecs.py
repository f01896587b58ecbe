import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from helpers import FLOATS, all_reduce, assert_same_bits, assert_within_bound, import_source, random_inputs

import thinreduce as tr
from thinreduce.kernels import casts
from thinreduce.kernels.codecs.hadamard import reference_rotate

QUANTIZING = [name for name in tr.CODECS if name != "none"]


@triton.jit
def map_kernel(x_ptr, out_ptr, n, FUNCTION: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out_ptr + i, FUNCTION(tl.load(x_ptr + i, mask=i < n)), mask=i < n)


def mapped(function, x, dtype, device):
    out = torch.empty(len(x), dtype=dtype, device=device)
    tr.launch(map_kernel, triton.cdiv(len(x), 256), x.to(device), out, len(x), function)
    return out.cpu()


@pytest.mark.parametrize("encode", [casts.to_e4m3, casts.to_e4m3_portable], ids=lambda f: f.__name__)
def test_e4m3_encoding(encode, device):
    def cast(values):
        return mapped(encode, values, torch.uint8, device).view(torch.float8_e4m3fn)

    assert cast(torch.tensor([125, 31.5, 1.96875, 17, 19, 465])).tolist() == [128, 32, 2, 16, 20, 448]
    halves = torch.arange(2**16).to(torch.int16).view(torch.float16).float()
    # Just past a tie is where a cast that goes through fp16 fails.
    values = torch.cat([halves, halves.nextafter(torch.tensor(torch.inf)), halves.nextafter(torch.tensor(-torch.inf))])
    assert_same_bits(cast(values), values.clamp(-448, 448).to(torch.float8_e4m3fn))


@pytest.mark.parametrize("decode", [casts.from_e4m3, casts.from_e4m3_portable], ids=lambda f: f.__name__)
def test_e4m3_decoding(decode, device):
    codes = torch.arange(256).to(torch.uint8)
    assert_same_bits(mapped(decode, codes, torch.float32, device), codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("encode", [casts.to_e5m2, casts.to_e5m2_portable], ids=lambda f: f.__name__)
def test_e5m2_casts(encode, device):
    halves = torch.arange(2**16).to(torch.int16).view(torch.float16).float()
    values = torch.cat([halves, halves.nextafter(torch.tensor(torch.inf))])
    expected = values.clamp(-57344, 57344).to(torch.float8_e5m2)
    codes = mapped(encode, values, torch.uint8, device)
    assert_same_bits(codes.view(torch.float8_e5m2), expected)
    assert_same_bits(mapped(casts.from_e5m2, codes, torch.float32, device), expected.float())


def test_mxfp8_scales_are_the_smallest_powers_of_two_that_do_not_clip(device):
    x = torch.tensor([448.0, 449, 1, torch.inf], device=device).repeat_interleave(32)
    assert tr.quantize(x, tr.CommConfig("mxfp8")).scales.tolist() == [127, 128, 119, 255]


@pytest.mark.parametrize(
    ("codec", "bits"),
    [
        ("mxfp8", 8.25),
        ("int8_hadamard", 8.25),
        ("int6", 6.25),
        ("int5", 5.25),
        ("int4", 4.5),
        ("int3", 3.5),
        ("mxfp4", 4.25),
    ],
)
def test_packets_hold_the_references_codes_in_the_stated_bits(codec, bits, device):
    x, built = torch.randn(16384), tr.CODECS[codec]
    packed, groups = tr.quantize(x.to(device), tr.CommConfig(codec)), x.view(-1, built.group_size)
    codes, _ = built.reference_encode(reference_rotate(groups) if built.rotated else groups)
    assert packed.nbytes * 8 == bits * len(x) and torch.equal(packed.codes.cpu(), codes.to(torch.uint8))


def test_the_rotation_is_orthogonal_and_tames_outliers():
    basis = reference_rotate(torch.eye(64))
    assert torch.equal(basis @ basis.T, 64 * torch.eye(64))
    assert reference_rotate(torch.ones(1, 64)).abs().max() < 32
    x = torch.randn(4096, 64)
    x[:, 3] *= 100
    plain, rotated = (tr.dequantize(tr.quantize(x, tr.CommConfig(name))) - x for name in ("int8", "int8_hadamard"))
    assert rotated.norm() < plain.norm() / 4


@pytest.mark.parametrize("codec", QUANTIZING)
def test_a_non_finite_value_spoils_exactly_its_group(codec, device):
    x = torch.randn(6, tr.CODECS[codec].group_size, device=device)
    x[1, 3], x[4, 0] = torch.nan, -torch.inf
    result = tr.dequantize(tr.quantize(x, tr.CommConfig(codec)))
    assert result[[1, 4]].isnan().all() and result[[0, 2, 3, 5]].isfinite().all()


def test_int8_rounds_to_nearest_even(device):
    packed = tr.quantize(torch.tensor([127, 0.6, -0.6, 1.5, 2.5, 126.6], device=device), tr.CommConfig(codec="int8"))
    assert packed.codes.view(torch.int8)[0, :7].tolist() == [127, 1, -1, 2, 2, 127, 0]
    assert packed.scales.tolist() == [1.0]


@pytest.mark.parametrize("codec", tr.CODECS)
@pytest.mark.integration
@pytest.mark.every_case
def test_the_stages_alone_make_an_all_reduce(codec, device):
    config, inputs = tr.CommConfig(codec=codec), random_inputs(3, (37, 301))
    total = tr.reduce_packed([tr.quantize(x.to(device).T, config) for x in inputs], op="avg")
    assert_same_bits(tr.dequantize(total), tr.reference_all_reduce([x.T for x in inputs], config, "avg"))


def test_packed_tensors_describe_themselves(device):
    x = torch.randn(16384, device=device)
    packed = tr.quantize(x, tr.CommConfig(codec="int8", group_size=64))
    assert (packed.codes.shape, packed.scales.shape, packed.nbytes) == ((256, 64), (256,), 16384 + 4 * 256)
    assert tr.dequantize(tr.quantize(x[:0])).shape == (0,)
    with pytest.raises(ValueError, match="must agree"):
        tr.reduce_packed([packed, tr.quantize(x, tr.CommConfig(codec="fp8_e4m3", group_size=64))])


@pytest.mark.parametrize("codec", QUANTIZING)
@pytest.mark.integration
@pytest.mark.every_case
def test_relative_error_does_not_depend_on_magnitude(codec, device):
    config, x = tr.CommConfig(codec=codec), torch.randn(4096, device=device)
    x = x / x.view(-1, 128).abs().amax(1).repeat_interleave(128)
    unit = tr.dequantize(tr.quantize(x, config))
    for exponent in (-100, -40, 40, 100):
        assert_same_bits(tr.dequantize(tr.quantize(x * 2.0**exponent, config)), unit * 2.0**exponent)
    for exponent in (-115, -130, -148):
        assert tr.dequantize(tr.quantize(x * 2.0**exponent, config)).abs().max() <= 2.0 ** (exponent + 2)


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("codec", tr.CODECS)
def test_the_error_bound_holds_and_is_not_slack(codec, dtype, op):
    config = tr.CommConfig(codec=codec)
    large = [8] if dtype == torch.float16 else [12, 100]  # Larger fp16 sums overflow, and then there is no bound.
    for exponent in (-140, -112, -100, -20, 0, *large):
        heavy_tails = [x * torch.randn(x.shape).exp() * 2.0**exponent for x in random_inputs(6, 10_000, torch.float32)]
        inputs = [x.to(dtype) for x in heavy_tails]
        for shaped in (config, dataclasses.replace(config, ranks_per_numa=3)):
            assert_within_bound(tr.reference_all_reduce(inputs, shaped, op), inputs, shaped, op)
    inputs = random_inputs(2, 50_000, dtype)
    exact = (inputs[0].double() + inputs[1].double()) / (2 if op == "avg" else 1)
    used = (tr.reference_all_reduce(inputs, config, op) - exact).abs() / tr.error_bound(inputs, config, op)
    # A rotated group's errors could all add up in one element, and hardly ever do.
    assert used.max() > (0.05 if tr.CODECS[codec].rotated else 0.2)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_bound_that_is_not_finite_vouches_for_nothing(value):
    inputs, config = random_inputs(2, 1000), tr.CommConfig("int8")
    inputs[0][7] = value
    with pytest.raises(AssertionError, match="not finite"):
        assert_within_bound(tr.reference_all_reduce(inputs, config), inputs, config)


USER_CODEC = """
import torch, triton, triton.language as tl
import thinreduce as tr

@triton.jit
def encode(values):
    return tl.clamp(tl.floor(values * {0}) + 128, 0, 255), tl.max(values, 1)

@triton.jit
def decode(codes, scales):
    return (codes.to(tl.float32) - 128) * (1 / {0})

FIXED_POINT = tr.Codec(
    name="fixed_point", bits=8, encode=encode, decode=decode, scale_dtype=None,
    reference_encode=lambda values: (((values * {0}).floor() + 128).clamp(0, 255), values.amax(1)),
    reference_decode=lambda codes, scales: (codes.float() - 128) * (1 / {0}),
)
"""


@pytest.mark.integration
def test_a_users_codec_works_and_an_edit_takes_effect(tmp_path, device):
    inputs, results = random_inputs(3, 5000), []
    for steps in ("8.0", "16.0"):
        config = tr.CommConfig(codec=import_source(tmp_path, "cell", USER_CODEC.format(steps)).FIXED_POINT)
        results.append(all_reduce(inputs, config, device=device))
    assert not torch.equal(*results)
    with pytest.raises(ValueError, match="no `error` function"):
        tr.error_bound(inputs, config)


@pytest.mark.parametrize(
    ("change", "error"),
    [({"bits": 9}, ValueError), ({"encode": len}, TypeError), ({"scale_dtype": torch.float64}, ValueError)],
)
def test_a_bad_codec_names_its_field(change, error):
    with pytest.raises(error, match=next(iter(change))):
        dataclasses.replace(tr.CODECS["int8"], **change)
