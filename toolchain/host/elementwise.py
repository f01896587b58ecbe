"""The table of elementwise ops: each maps C for its operands to C for its result."""

from collections.abc import Callable, Sequence

from ..errors import UnsupportedOpError
from ..ir import Op
from .libdevice import libdevice_template
from .scalars import bit_width, c_type, from_bits, is_narrow_float, narrowed, signed, to_bits, widened

Rule = Callable[[Op, Sequence[str]], str]


def _integer(template: str, is_signed: bool = False) -> Rule:
    """`{U}` is an unsigned type that C will not promote to int, and `{W}` is the width in bits."""

    def rule(op: Op, args: Sequence[str]) -> str:
        element = op.operands[0].type.element
        operands = [signed(arg, element) if is_signed else arg for arg in args]
        code = template.format(*operands, U="u64" if element == "i64" else "u32", W=bit_width(element))
        return f"({code}) & 1" if op.result.type.element == "i1" else code

    return rule


def _float(template: str) -> Rule:
    """`{f}` is the suffix that selects libm's single-precision function."""

    def rule(op: Op, args: Sequence[str]) -> str:
        operands = [widened(arg, value.type.element) for arg, value in zip(args, op.operands, strict=True)]
        code = template.format(*operands, f="" if op.operands[0].type.element == "f64" else "f")
        return narrowed(code, op.result.type.element)

    return rule


def float_comparison(op: Op, negation: str) -> str:
    ordered = ["{0} < {0}", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"]
    ordered += ["({0} < {1}) | ({0} > {1})", "({0} == {0}) & ({1} == {1})"]
    # Each unordered predicate is the negation of an ordered one.
    negated, predicate = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}, op.integer("predicate")
    return f"{negation}({ordered[negated[predicate]]})" if predicate in negated else ordered[predicate]


def _compare_integers(op: Op, args: Sequence[str]) -> str:
    predicate = op.integer("predicate")
    operator = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")[predicate]
    return _integer(f"{{0}} {operator} {{1}}", is_signed=2 <= predicate <= 5)(op, args)


def _rounded(code: str, op: Op, exact_in_float: bool) -> str:
    """Converts a C number to the op's float type with a single rounding."""
    target = op.result.type.element
    if not is_narrow_float(target):
        return f"({c_type(target)}){code}"
    code = f"(float){code}" if exact_in_float else f"round_to_odd({code})"
    return narrowed(code, target)


def _float_to_float(op: Op, args: Sequence[str]) -> str:
    source, target = op.operands[0].type.element, op.result.type.element
    if op.attributes.get("rounding", "").startswith("0"):
        if source != "f32" or target not in ("f16", "bf16"):
            raise UnsupportedOpError(op, f"from {source} to {target}, rounding toward zero")
        return f"to_{target}_rtz({args[0]})"
    return _rounded(widened(args[0], source), op, exact_in_float=source != "f64")


def _integer_to_float(op: Op, args: Sequence[str]) -> str:
    source = op.operands[0].type.element
    code = signed(args[0], source) if op.name == "arith.sitofp" else args[0]
    return _rounded(code, op, exact_in_float=bit_width(source) <= 16)


def _float_to_integer(op: Op, args: Sequence[str]) -> str:
    """Saturates, and turns NaN into zero, as PTX does. GPUs convert to 16 bits at least, so a byte wraps."""
    bits = max(16, bit_width(op.result.type.element))
    is_signed = op.name == "arith.fptosi"
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if is_signed else (0, 2**bits)
    cast = f"(u64)({'i' if is_signed else 'u'}64)" if bits == 64 else f"(u32)({'i' if is_signed else 'u'}32)"
    inside = f"{cast}({{0}} > {low}.0{{f}} ? {{0}} : {{0}} == {{0}} ? {low}.0{{f}} : 0)"
    return _float(f"{{0}} >= {high}.0{{f}} ? {high - 1}u : {inside}")(op, args)


def _bitcast(op: Op, args: Sequence[str]) -> str:
    source, target = op.operands[0].type.element, op.result.type.element
    return args[0] if source == target else from_bits(to_bits(args[0], source), target)


def _fused_multiply_add(op: Op, args: Sequence[str]) -> str:
    narrow = is_narrow_float(op.result.type.element)
    return _float("round_to_odd(fma({0}, {1}, {2}))" if narrow else "fma{f}({0}, {1}, {2})")(op, args)


def _clamp(op: Op, args: Sequence[str]) -> str:
    nan = "{0} != {0} ? {0} : " if op.integer("propagateNan") else ""
    return _float(nan + "{0} > {2} ? {2} : {0} >= {1} ? {0} : {1}")(op, args)


_LIBM = "exp exp2 log log2 sin cos sqrt erf floor ceil".split()  # noqa: SIM905


def _libdevice(op: Op, args: Sequence[str]) -> str:
    symbol, result = op.string("symbol"), c_type(op.result.type.element)
    if (template := libdevice_template(symbol, result)) is None:
        raise UnsupportedOpError(op, symbol)
    suffix = "" if any(value.type.element == "f64" for value in op.operands) else "f"
    return f"({result})({template.format(*args, f=suffix)})"


# Of two zeros, a GPU's maximum picks the positive one and its minimum the negative one.
_LARGER = "{0} > {1} ? {0} : {0} == {1} ? ({0} == 0 ? {0} + {1} : {0}) : {1}"
_SMALLER = "{0} < {1} ? {0} : {0} == {1} ? ({0} == 0 ? -(-{0} - {1}) : {0}) : {1}"

ELEMENTWISE: dict[str, Rule] = {
    "arith.addi": _integer("({U}){0} + {1}"),
    "arith.subi": _integer("({U}){0} - {1}"),
    "arith.muli": _integer("({U}){0} * {1}"),
    # Masked-off elements often divide by zero. That is harmless on a GPU, so it must not trap here.
    "arith.divsi": _integer("{1} == 0 ? ({U})-1 : {1} == -1 ? -({U}){0} : {0} / {1}", is_signed=True),
    "arith.remsi": _integer("{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}", is_signed=True),
    "arith.divui": _integer("{1} == 0 ? ({U})-1 : {0} / {1}"),
    "arith.remui": _integer("{1} == 0 ? {0} : {0} % {1}"),
    "arith.andi": _integer("{0} & {1}"),
    "arith.ori": _integer("{0} | {1}"),
    "arith.xori": _integer("{0} ^ {1}"),
    "arith.shli": _integer("{1} < {W} ? ({U}){0} << {1} : 0"),
    "arith.shrui": _integer("{1} < {W} ? {0} >> {1} : 0"),
    "arith.shrsi": _integer("{0} >> (({U}){1} < {W} ? {1} : {W} - 1)", is_signed=True),
    "arith.maxsi": _integer("{0} > {1} ? {0} : {1}", is_signed=True),
    "arith.minsi": _integer("{0} < {1} ? {0} : {1}", is_signed=True),
    "arith.maxui": _integer("{0} > {1} ? {0} : {1}"),
    "arith.minui": _integer("{0} < {1} ? {0} : {1}"),
    "math.absi": _integer("{0} < 0 ? -({U}){0} : {0}", is_signed=True),
    "tt.mulhiui": _integer("(unsigned __int128){0} * {1} >> {W}"),
    "arith.cmpi": _compare_integers,
    "arith.extsi": _integer("{0}", is_signed=True),
    "arith.extui": _integer("{0}"),
    "arith.trunci": _integer("{0}"),
    "arith.addf": _float("{0} + {1}"),
    "arith.subf": _float("{0} - {1}"),
    "arith.mulf": _float("{0} * {1}"),
    "arith.divf": _float("{0} / {1}"),
    "tt.precise_divf": _float("{0} / {1}"),
    "tt.approx_divf": _float("{0} / {1}"),
    "arith.remf": _float("fmod{f}({0}, {1})"),
    "arith.negf": _float("-{0}"),
    "arith.maxnumf": _float("{1} != {1} ? {0} : " + _LARGER),
    "arith.minnumf": _float("{1} != {1} ? {0} : " + _SMALLER),
    "arith.maximumf": _float("{0} != {0} ? {0} : " + _LARGER),
    "arith.minimumf": _float("{0} != {0} ? {0} : " + _SMALLER),
    "tt.clampf": _clamp,
    "math.fma": _fused_multiply_add,
    "math.absf": _float("fabs{f}({0})"),
    "math.rsqrt": _float("1 / sqrt{f}({0})"),
    "tt.precise_sqrt": _float("sqrt{f}({0})"),
    **{f"math.{name}": _float(name + "{f}({0})") for name in _LIBM},
    "tt.extern_elementwise": _libdevice,
    "arith.cmpf": lambda op, args: _float(float_comparison(op, "!"))(op, args),
    "arith.extf": _float_to_float,
    "arith.truncf": _float_to_float,
    "tt.fp_to_fp": _float_to_float,
    "arith.sitofp": _integer_to_float,
    "arith.uitofp": _integer_to_float,
    "arith.fptosi": _float_to_integer,
    "arith.fptoui": _float_to_integer,
    "arith.bitcast": _bitcast,
    "tt.bitcast": _bitcast,
    "tt.int_to_ptr": _bitcast,
    "tt.ptr_to_int": _bitcast,
    "arith.select": lambda op, args: "{} ? {} : {}".format(*args),
}
