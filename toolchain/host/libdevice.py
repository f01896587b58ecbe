"""CUDA's libdevice, as C templates over the operands. `{f}` selects libm's single-precision function.

What libm lacks is in libdevice.h, and is computed in long double and then rounded.
"""

import re

# ruff: noqa: SIM905
_IN_LIBM = """
    acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 fabs floor j0 j1 lgamma log log10
    log1p log2 logb nearbyint rint round sin sinh sqrt tan tanh tgamma trunc y0 y1
""".split()
_BINARY_IN_LIBM = "atan2 copysign fdim fmod hypot nextafter pow remainder".split()
_IN_HEADER = "cospi cyl_bessel_i0 cyl_bessel_i1 erfcinv erfcx erfinv sinpi".split()
_NORM3 = "hypotl(hypotl({0}, {1}), {2})"
_NORM4 = "hypotl(hypotl({0}, {1}), hypotl({2}, {3}))"

# Named as for fp64. The name for fp32 ends in f.
_FLOAT = {
    **{name: name + "{f}({0})" for name in _IN_LIBM},
    **{name: name + "{f}({0}, {1})" for name in _BINARY_IN_LIBM},
    **{name: "nv_" + name + "({0})" for name in _IN_HEADER},
    "fma": "fma{f}({0}, {1}, {2})",
    "rsqrt": "1 / sqrt{f}({0})",
    "rcbrt": "1 / cbrtl({0})",
    "rhypot": "1 / hypotl({0}, {1})",
    "norm3d": _NORM3,
    "norm4d": _NORM4,
    "rnorm3d": f"1 / {_NORM3}",
    "rnorm4d": f"1 / {_NORM4}",
    "normcdf": "erfcl(-{0} / M_SQRT2l) / 2",
    "normcdfinv": "0 - M_SQRT2l * nv_erfcinv(2.0L * {0})",
    "powi": "pow({0}, (i32){1})",
    "ldexp": "ldexp{f}({0}, (i32){1})",
    "scalbn": "ldexp{f}({0}, (i32){1})",
    "jn": "(i32){0} < 0 ? NAN : jn({0}, {1})",
    "yn": "(i32){0} < 0 ? NAN : yn({0}, {1})",
    "ilogb": "{0} == 0 || {0} != {0} ? INT32_MIN : ilogb({0})",
    "llrint": "nv_to_ll(rint({0}))",
    "llround": "nv_to_ll(round({0}))",
}
_OTHERS = {
    **{f"fast_{name}f": _FLOAT[name] for name in "cos exp exp10 log log10 log2 sin tan".split()},
    "fast_powf": "exp2({1} * log2({0}))",  # Unlike pow, it is NaN for every negative base.
    "fast_fdividef": "{0} / {1}",
    "frsqrt_rn": "1 / sqrtl({0})",
    "saturatef": "{0} > 0 ? ({0} < 1 ? {0} : 1) : 0",
    **dict.fromkeys(("isnanf", "isnand"), "{0} != {0}"),
    **dict.fromkeys(("isinff", "isinfd"), "fabs{f}({0}) == INFINITY"),
    **dict.fromkeys(("finitef", "isfinited"), "fabs{f}({0}) < INFINITY"),
    "signbitf": "f32_bits({0}) >> 31",
    "signbitd": "f64_bits({0}) >> 63",
    **dict.fromkeys(("float_as_int", "float_as_uint"), "f32_bits({0})"),
    **dict.fromkeys(("int_as_float", "uint_as_float"), "f32_from_bits({0})"),
    **dict.fromkeys(("double_as_longlong", "double2loint"), "f64_bits({0})"),
    "double2hiint": "f64_bits({0}) >> 32",
    "longlong_as_double": "f64_from_bits({0})",
    "hiloint2double": "f64_from_bits((u64){0} << 32 | {1})",
    "abs": "(i32){0} < 0 ? -{0} : {0}",
    "llabs": "(i64){0} < 0 ? -{0} : {0}",
    "clz": "{0} ? __builtin_clz({0}) : 32",
    "clzll": "{0} ? __builtin_clzll({0}) : 64",
    **dict.fromkeys(("ffs", "ffsll"), "__builtin_ffsll({0})"),
    **dict.fromkeys(("popc", "popcll"), "__builtin_popcountll({0})"),
    "brev": "nv_reverse_bits({0}) >> 32",
    "brevll": "nv_reverse_bits({0})",
    "byte_perm": "nv_permute_bytes((u64){1} << 32 | {0}, {2})",
    "mulhi": "(i64)(i32){0} * (i32){1} >> 32",
    "umulhi": "(u64){0} * {1} >> 32",
    "mul64hi": "(__int128)(i64){0} * (i64){1} >> 64",
    "umul64hi": "(unsigned __int128){0} * {1} >> 64",
    "mul24": "(i64)((i32)({0} << 8) >> 8) * ((i32)({1} << 8) >> 8)",
    "umul24": "({0} & 0xffffff) * ({1} & 0xffffff)",
    "hadd": "((i64)(i32){0} + (i32){1}) >> 1",
    "rhadd": "((i64)(i32){0} + (i32){1} + 1) >> 1",
    "uhadd": "((u64){0} + {1}) >> 1",
    "urhadd": "((u64){0} + {1} + 1) >> 1",
    "sad": "((i32){0} < (i32){1} ? {1} - {0} : {0} - {1}) + {2}",
    "usad": "({0} < {1} ? {1} - {0} : {0} - {1}) + {2}",
}

# The names of these end in a rounding mode.
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "rcp": "1 / {0}"}
_ROUNDED = {
    **{kind + name: code for name, code in (_ARITHMETIC | {"sqrt": _FLOAT["sqrt"]}).items() for kind in "fd"},
    **dict.fromkeys(("fma", "fmaf"), _FLOAT["fma"]),
    "double2float": "{0}",
    **{
        f"{source}2{target}": f"(long double)({cast}){{0}}"
        for source, cast in {"int": "i32", "uint": "u32", "ll": "i64", "ull": "u64"}.items()
        for target in ("float", "double")
    },
}
_MODES = {"rn": "FE_TONEAREST", "rz": "FE_TOWARDZERO", "rd": "FE_DOWNWARD", "ru": "FE_UPWARD"}
_TO_INTEGER = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_TEMPLATES = _FLOAT | {f"{name}f": code for name, code in _FLOAT.items()} | _OTHERS


def libdevice_template(symbol: str, result_type: str) -> str | None:
    """`result_type` is a C type."""
    if not symbol.startswith("__nv_"):
        return None
    name = symbol.removeprefix("__nv_")
    operation, _, mode = name.rpartition("_")
    if name in _TEMPLATES or mode not in _MODES:
        return _TEMPLATES.get(name)
    if conversion := re.fullmatch(r"(float|double)2(u?int|u?ll)", operation):
        # As in PTX, NaN becomes zero unless a 64-bit type is involved.
        is_narrow = conversion[1] == "float" and conversion[2].endswith("int")
        nan = "0" if is_narrow else f"1ull << (8 * sizeof({result_type}) - 1)"
        return f"{{0}} != {{0}} ? {nan} : nv_to_{conversion[2]}({_TO_INTEGER[mode]}{{f}}({{0}}))"
    if (code := _ROUNDED.get(operation)) is None or mode == "rn":
        return code
    return f"ROUNDED({_MODES[mode]}, {result_type}, {re.sub(r'({[0-9]})', lambda found: f'OPAQUE({found[0]})', code)})"
