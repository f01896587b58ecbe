"""libdevice on the CPU, against PyTorch and against NVIDIA's own code on the emulator."""

import pytest
import torch
from helpers import assert_same_bits, import_source

import thinreduce as tr

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n@triton.jit\n"
EDGES = [0.0, -0.0, 1, -1, 0.5, -1.5, 2, 2.5, 1e-20, 0.999, 30, torch.inf, -torch.inf, torch.nan]


def evaluate(folder, calls, a, b, dtype, run=tr.run_ranks):
    lines = ["def kernel(out, a_ptr, b_ptr):", "i = tl.arange(0, 64)", "a, b = tl.load(a_ptr + i), tl.load(b_ptr + i)"]
    lines += [f"tl.store(out + {64 * row} + i, libdevice.{call})" for row, call in enumerate(calls)]
    kernel, out = (
        import_source(folder, "calls", HEADER + "\n    ".join(lines)).kernel,
        torch.zeros(len(calls), 64, dtype=dtype),
    )
    run(lambda comm: tr.launch(kernel, 1, out, a, b), 1)
    return dict(zip(calls, out, strict=True))


def floats(dtype):
    a = torch.cat([torch.tensor(EDGES, dtype=dtype), 2 * torch.randn(64 - len(EDGES), dtype=dtype)])
    return a, a[torch.randperm(64)]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.integration)], ids=str)
def test_functions_against_pytorch(tmp_path, dtype):
    a, b = floats(dtype)
    x, y = a.double(), b.double()
    expected = {f"{name}(a)": getattr(x, name)() for name in ("asin", "rsqrt", "erfinv", "sinh", "isnan", "isinf")}
    expected |= {
        "atan2(a, b)": x.atan2(y),
        "pow(a, -3)": x**-3,
        "erfcx(a)": torch.special.erfcx(x),
        "normcdfinv(a)": torch.special.ndtri(x),
        "cyl_bessel_i0(a)": torch.where(x.isinf(), x.abs(), torch.special.i0(x)),
        "cyl_bessel_i1(a)": torch.where(x.isinf(), x, torch.special.i1(x)),
    }
    for call, found in evaluate(tmp_path, expected, a, b, dtype).items():
        tolerance = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(found, expected[call].to(dtype), **tolerance, msg=f"{call}: {{}}".format)


@pytest.mark.integration
def test_exact_functions_have_the_bits_of_nvidias(tmp_path):
    word, other = "a.to(tl.int32, bitcast=True)", "b.to(tl.int32, bitcast=True)"
    rounded = ["add_{}(a, b)", "div_{}(a, b)", "fma_{}(a, b, a)", "float2int_{}(a)", f"int2float_{{}}({word})"]
    calls = [call.format(mode) for call in rounded for mode in ("rn", "rz", "rd", "ru")]
    calls += ["round(a)", "saturatef(a)", "signbit(a)", "ilogb(a)", "llrint(a)", "float2uint_rz(a * 1e9)"]
    calls += [f"{name}({word})" for name in ("clz", "popc", "brev")]
    calls += [f"abs({word} | 1)"]  # LLVM leaves it undefined for the most negative integer.
    calls += [f"{name}({word}, {other})" for name in ("mulhi", "mul24", "hadd", "rhadd")]
    calls += ["isnan(libdevice.fast_powf(a, b))"]
    calls += [f"byte_perm({word}, {other}, {word})"]
    arguments = tmp_path, calls, *floats(torch.float32), torch.float64
    expected = evaluate(*arguments, tr.emulate)
    for call, found in evaluate(*arguments).items():
        try:
            assert_same_bits(found, expected[call])
        except AssertionError as error:
            raise AssertionError(f"{call}: {error}") from None


def test_an_unknown_function_is_named(tmp_path):
    with pytest.raises(tr.UnsupportedOpError, match="__nv_rcp64h"):
        evaluate(tmp_path, ["rcp64h(a)"], *floats(torch.float64), torch.float64)
