"""Each elementwise op of the CPU backend, against PyTorch."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from helpers import FLOATS, assert_same_bits, import_source

import thinreduce as tr

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n"


BLOCK = 64


@pytest.fixture(autouse=True, params=[64, pytest.param(4, marks=pytest.mark.integration)], ids=["vectors", "scalars"])
def block(request, monkeypatch):
    """A tile of fewer elements than a vector takes the scalar form of every op."""
    monkeypatch.setitem(globals(), "BLOCK", request.param)


def evaluate(folder, expressions, *inputs, dtype):
    """One kernel that stores each expression of a, b and c in its own row."""
    names = "abc"[: len(inputs)]
    lines = ["@triton.jit", f"def kernel(out, n, {', '.join(f'{name}_ptr' for name in names)}):"]
    lines += [f"    i = tl.program_id(0) * {BLOCK} + tl.arange(0, {BLOCK})"]
    lines += [f"    {name} = tl.load({name}_ptr + i, mask=i < n)" for name in names]
    lines += [f"    tl.store(out + {row} * n + i, {code}, mask=i < n)" for row, code in enumerate(expressions)]
    kernel = import_source(folder, "generated", HEADER + "\n".join(lines)).kernel
    count = len(inputs[0])
    out = torch.zeros(len(expressions), count, dtype=dtype)
    tr.launch(kernel, triton.cdiv(count, BLOCK), out, count, *inputs)
    return dict(zip(expressions, out, strict=True))


def assert_all(folder, expected, *inputs, dtype):
    for code, found in evaluate(folder, list(expected), *inputs, dtype=dtype).items():
        try:
            assert_same_bits(found, expected[code].to(dtype))
        except AssertionError as error:
            raise AssertionError(f"{code}: {error}") from None


def pairs(edges, randoms):
    grid = torch.cartesian_prod(torch.arange(len(edges)), torch.arange(len(edges)))
    return torch.cat([edges[grid[:, 0]], randoms[0]]), torch.cat([edges[grid[:, 1]], randoms[1]])


def integer_pairs(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = torch.tensor([low, low + 1, 0, 1, 2, 7, high - 1, high, *([-1, -7] if low else [])], dtype=dtype)
    return pairs(edges, torch.randint(low, high, (2, 1000), dtype=dtype))


def float_pairs(dtype):
    limits = torch.finfo(dtype)
    edges = [0.0, 1.0, 2.5, limits.max, limits.tiny, limits.tiny / 4, torch.inf, torch.nan]
    randoms = torch.randn(2, 2000) * torch.randn(2, 2000).mul(3).exp()
    return pairs(torch.tensor(edges + [-value for value in edges], dtype=dtype), randoms.to(dtype))


def every_value(dtype):
    return torch.arange(2 ** (8 * dtype.itemsize)).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def rounding_cases():
    """Every bf16 and fp16 value, the ties between them, and the fp32 neighbours of all those."""
    values = torch.cat([every_value(torch.bfloat16).float(), every_value(torch.float16).float()])
    values = torch.cat([values, (values[:-1].double() / 2 + values[1:].double() / 2).float(), torch.tensor([65520.0])])
    low_payload_nan = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    up, down = (values.nextafter(torch.tensor(limit)) for limit in (torch.inf, -torch.inf))
    return torch.cat([values, up, down, low_payload_nan])


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic(tmp_path, dtype):
    a, b = integer_pairs(dtype)
    shift = b & (8 * dtype.itemsize - 1)
    divisor = torch.where((b == 0) | (b.long() == -1), 3, b)
    expected = {
        "a + b": a + b,
        "a - b": a - b,
        "a * b": a * b,
        "a & b": a & b,
        "a | b": a | b,
        "a ^ b": a ^ b,
        "~a": ~a,
        "-a": -a,
        "tl.abs(a)": a.abs(),
        "tl.maximum(a, b)": torch.maximum(a, b),
        "tl.minimum(a, b)": torch.minimum(a, b),
        "tl.where(a < b, a, 5)": torch.where(a < b, a, 5),
        "a // c": torch.div(a, divisor, rounding_mode="trunc"),
        "a % c": torch.fmod(a, divisor),
        f"a << (b & {8 * dtype.itemsize - 1})": a << shift,
        f"a >> (b & {8 * dtype.itemsize - 1})": a >> shift,
    }
    assert_all(tmp_path, expected, a, b, divisor, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32], ids=str)
def test_division_by_constants(tmp_path, dtype):
    a, _ = integer_pairs(dtype)
    expected = {f"a // {by}": a.div(by, rounding_mode="trunc") for by in (8, 7, -2)}
    assert_all(tmp_path, expected | {f"a % {by}": a.fmod(by) for by in (8, 7, -2)}, a, dtype=dtype)


def test_division_by_zero_does_not_trap(tmp_path):
    a, b = integer_pairs(torch.int32)
    found = evaluate(tmp_path, ["a // b", "a % b", "a.to(tl.uint32) // b.to(tl.uint32)"], a, b, dtype=torch.int32)
    assert_same_bits(found["a // b"][b == 7], torch.div(a[b == 7], 7, rounding_mode="trunc"))


def test_unsigned_high_product(tmp_path):
    a, b = integer_pairs(torch.int32)
    products = [(x % 2**32) * (y % 2**32) >> 32 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert_all(
        tmp_path, {"tl.umulhi(a.to(tl.uint32), b.to(tl.uint32))": torch.tensor(products)}, a, b, dtype=torch.int64
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64, *FLOATS], ids=str)
def test_comparisons(tmp_path, dtype):
    a, b = float_pairs(dtype) if dtype.is_floating_point else integer_pairs(dtype)
    codes = ["a == b", "a != b", "a < b", "a <= b", "a > b", "a >= b", "(a < b) ^ (a != 0)", "~(a < b) & (b > 1)"]
    assert_all(tmp_path, {code: eval(code, {"a": a, "b": b}) for code in codes}, a, b, dtype=torch.bool)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_float_arithmetic(tmp_path, dtype):
    a, b = float_pairs(dtype)
    zeros = (a == 0) & (b == 0)
    larger, smaller = torch.where(zeros, a + b, torch.fmax(a, b)), torch.where(zeros, -(-a - b), torch.fmin(a, b))
    either_nan = a.isnan() | b.isnan()
    expected = {
        "a + b": a + b,
        "a - b": a - b,
        "a * b": a * b,
        "a / b": a / b,
        "a * b + a": a * b + a,
        "tl.abs(a)": a.abs(),
        "tl.maximum(a, b)": larger,
        "tl.minimum(a, b)": smaller,
        "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)": torch.where(either_nan, torch.nan, larger),
        "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)": torch.where(either_nan, torch.nan, smaller),
        "tl.clamp(a, -2.0, 2.0)": a.nan_to_num(nan=-2).clamp(-2, 2),
        "tl.clamp(a, -2.0, 2.0, propagate_nan=tl.PropagateNan.ALL)": a.clamp(-2, 2),
    }
    assert_all(tmp_path, expected, a, b, dtype=dtype)


def test_exactly_rounded_functions(tmp_path):
    a, b = float_pairs(torch.float32)
    expected = {
        "tl.div_rn(a, b)": a / b,
        "tl.sqrt_rn(a)": a.double().sqrt(),
        "tl.floor(a)": a.floor(),
        "tl.ceil(a)": a.ceil(),
        "libdevice.rint(a)": a.round(),
        "a % b": torch.fmod(a.double(), b.double()),
    }
    assert_all(tmp_path, expected, a, b, dtype=torch.float32)


def test_fused_multiply_add_rounds_once(tmp_path):
    a, b = torch.randn(2, 1000)
    expected = {"tl.fma(a, b, -(a * b))": a.double() * b.double() - (a * b).double()}
    assert expected["tl.fma(a, b, -(a * b))"].any()
    assert_all(tmp_path, expected, a, b, dtype=torch.float32)


def test_approximate_functions(tmp_path):
    a = torch.rand(1000) * 8 + 0.01
    codes = {f"tl.{name}(a)": name for name in ["exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf"]}
    codes |= {"tl.sigmoid(a)": "sigmoid", "libdevice.tanh(a)": "tanh"}
    for code, found in evaluate(tmp_path, list(codes), a, dtype=torch.float32).items():
        torch.testing.assert_close(found.double(), getattr(a.double(), codes[code])(), rtol=2**-22, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8], ids=str)
def test_widening_every_code(tmp_path, dtype):
    codes = every_value(dtype)
    assert_all(tmp_path, {"a.to(tl.float32)": codes.float()}, codes, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8], ids=str)
def test_narrowing_rounds_to_nearest_even(tmp_path, dtype):
    values, largest = rounding_cases(), torch.finfo(dtype).max
    expected = values.clamp(-largest, largest) if dtype in FP8 else values
    assert_all(tmp_path, {"a.to(out.dtype.element_ty)": expected}, values, dtype=dtype)


def test_widening_and_narrowing_again(tmp_path):
    a = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    expected = {f"a.to(tl.float32).to(tl.{to})": a.to(getattr(torch, to)) for to in ("float16", "bfloat16")}
    assert_all(tmp_path, expected, a, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrowing_toward_zero(tmp_path, dtype):
    values = rounding_cases()
    nearest = values.to(dtype)
    expected = torch.where(nearest.float().abs() > values.abs(), nearest.nextafter(torch.zeros_like(nearest)), nearest)
    assert_all(tmp_path, {"a.to(out.dtype.element_ty, fp_downcast_rounding='rtz')": expected}, values, dtype=dtype)


def test_wide_values_are_rounded_once(tmp_path):
    # Through fp32, each would first become a tie, and then round down.
    double = torch.tensor([1 + 2.0**-11 + 2.0**-40], dtype=torch.float64)
    assert evaluate(tmp_path, ["a.to(tl.float16)"], double, dtype=torch.float64)["a.to(tl.float16)"] == 1 + 2.0**-10
    integer = torch.tensor([2**30 + 2**22 + 1], dtype=torch.int32)
    assert evaluate(tmp_path, ["a.to(tl.bfloat16)"], integer, dtype=torch.float64)["a.to(tl.bfloat16)"] == 2**30 + 2**23


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_casts_from_integers(tmp_path, source):
    a, _ = integer_pairs(source)
    names = [str(dtype).removeprefix("torch.") for dtype in [*INTEGERS, torch.float32, torch.float64]]
    assert_all(tmp_path, {f"a.to(tl.{name})": a.to(getattr(torch, name)) for name in names}, a, dtype=torch.float64)


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(FLOATS, [torch.int32, torch.uint8, torch.int8])), ids=str
)
def test_casts_to_integers_truncate_and_saturate(tmp_path, source, target):
    a, _ = float_pairs(source)
    limits = torch.iinfo({torch.uint8: torch.uint16, torch.int8: torch.int16}.get(target, target))  # A byte wraps.
    expected = a.double().nan_to_num(nan=0).clamp(limits.min, limits.max).long()
    assert_all(tmp_path, {"a.to(out.dtype.element_ty)": expected}, a, dtype=target)


@triton.jit
def constants_kernel(out):
    dtype: tl.constexpr = out.dtype.element_ty
    tl.store(out + tl.arange(0, 2), tl.full((2,), 0.1, dtype))
    tl.store(out + 2, tl.full((), float("-inf"), dtype))
    tl.store(out + 3, tl.full((), 5e-6, dtype))  # Subnormal in fp16.


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_constants(dtype):
    out = torch.zeros(4, dtype=dtype)
    tr.launch(constants_kernel, 1, out)
    assert_same_bits(out, torch.tensor([0.1, 0.1, -torch.inf, 5e-6], dtype=dtype))
