"""The elementwise ops that have a vector form. Each maps C for its operands' lanes to C for its result's.

A lane has 32 bits. A narrower element lies in its low bits, and the rest is undefined unless a rule asks for it to be
extended. True is all ones. These must agree with elementwise.py to the bit.
"""

from collections.abc import Callable

from ..ir import Op
from .elementwise import float_comparison
from .scalars import bit_width, constant_integer, is_narrow_float

# C for an operand, by its number and by how it must be extended: "any", "zero" or "sign".
Operand = Callable[[int, str], str]
Rule = Callable[[Op, Operand], str]


def fits_a_lane(element: str) -> bool:
    return bit_width(element) <= 32


def extended(code: str, element: str, extension: str) -> str:
    if extension == "any" or (spare := 32 - bit_width(element)) == 0 or (element == "i1" and extension == "sign"):
        return code
    if extension == "zero":
        return f"({code} & {2 ** (32 - spare) - 1}u)"
    return f"(lanes)((ints)({code} << {spare}) >> {spare})"


def vector_rule(op: Op) -> Rule | None:
    elements = [value.type.element for value in (*op.operands, *op.results)]
    if not all(map(fits_a_lane, elements)) or op.attributes.get("rounding", "").startswith("0"):
        return None
    if "i1" in elements and op.name not in _TAKES_BOOLEANS:
        return None
    if op.name == "math.fma" and elements[0] != "f32":
        return None  # It would round twice.
    if op.name in ("arith.divsi", "arith.remsi") and (constant_integer(op.operands[1]) or 0) < 1:
        return None  # Only for these has the compiler a vector form, and none of them traps.
    if op.name in ("arith.sitofp", "arith.uitofp") and elements[0] == "i32":
        # Rounding twice would be wrong, and the CPU converts only signed integers.
        return _RULES[op.name] if (op.name, elements[1]) == ("arith.sitofp", "f32") else None
    return _RULES.get(op.name)


def _integer(template: str, *extensions: str) -> Rule:
    def rule(op: Op, operand: Operand) -> str:
        codes = [operand(number, extension) for number, extension in enumerate(extensions)]
        return template.format(*codes, W=bit_width(op.operands[0].type.element))

    return rule


def _float(template: str) -> Rule:
    def rule(op: Op, operand: Operand) -> str:
        codes = [_as_floats(operand, number, value.type.element) for number, value in enumerate(op.operands)]
        return _from_floats(template.format(*codes), op.result.type.element)

    return rule


def _as_floats(operand: Operand, number: int, element: str) -> str:
    code = operand(number, "sign" if element == "f8E4M3FN" else "any")
    return f"lanes_from_{element}({code})" if is_narrow_float(element) else f"(floats){code}"


def _from_floats(code: str, element: str) -> str:
    return f"lanes_to_{element}({code})" if is_narrow_float(element) else f"(lanes)({code})"


def _compare_integers(op: Op, operand: Operand) -> str:
    predicate = op.integer("predicate")
    operator = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")[predicate]
    cast, extension = ("(ints)", "sign") if 2 <= predicate <= 5 else ("", "zero")
    return f"(lanes)({cast}{operand(0, extension)} {operator} {cast}{operand(1, extension)})"


def _integer_to_float(extension: str) -> Rule:
    return lambda op, operand: _from_floats(
        f"__builtin_convertvector((ints){operand(0, extension)}, floats)", op.result.type.element
    )


_TAKES_BOOLEANS = {f"arith.{name}" for name in ("andi", "ori", "xori", "cmpi", "cmpf", "select", "extui", "extsi")}
_RULES: dict[str, Rule] = {
    "arith.addi": _integer("{0} + {1}", "any", "any"),
    "arith.subi": _integer("{0} - {1}", "any", "any"),
    "arith.muli": _integer("{0} * {1}", "any", "any"),
    "arith.divsi": _integer("(lanes)((ints){0} / (ints){1})", "sign", "sign"),
    "arith.remsi": _integer("(lanes)((ints){0} % (ints){1})", "sign", "sign"),
    "arith.andi": _integer("{0} & {1}", "any", "any"),
    "arith.ori": _integer("{0} | {1}", "any", "any"),
    "arith.xori": _integer("{0} ^ {1}", "any", "any"),
    "arith.shli": _integer("{0} << ({1} & 31) & (lanes)({1} < {W})", "any", "zero"),
    "arith.shrui": _integer("{0} >> ({1} & 31) & (lanes)({1} < {W})", "zero", "zero"),
    "arith.shrsi": _integer("(lanes)((ints){0} >> (ints)(({1} | (lanes)({1} > 31)) & 31))", "sign", "zero"),
    "arith.maxsi": _integer("max_signed({0}, {1})", "sign", "sign"),
    "arith.minsi": _integer("min_signed({0}, {1})", "sign", "sign"),
    "arith.maxui": _integer("max_unsigned({0}, {1})", "zero", "zero"),
    "arith.minui": _integer("min_unsigned({0}, {1})", "zero", "zero"),
    "arith.cmpi": _compare_integers,
    "arith.extsi": _integer("{0}", "sign"),
    "arith.extui": _integer("{0}", "zero"),
    "arith.trunci": _integer("{0}", "any"),
    "arith.select": _integer("choose({0}, {1}, {2})", "any", "any", "any"),
    "arith.addf": _float("{0} + {1}"),
    "arith.subf": _float("{0} - {1}"),
    "arith.mulf": _float("{0} * {1}"),
    "arith.divf": _float("{0} / {1}"),
    "tt.precise_divf": _float("{0} / {1}"),
    "math.fma": _float("fused_multiply_add({0}, {1}, {2})"),
    "arith.negf": _float("-{0}"),
    "math.absf": _float("(floats)((lanes){0} & 0x7fffffff)"),
    "arith.cmpf": lambda op, operand: _float(float_comparison(op, "~"))(op, operand),
    "arith.extf": _float("{0}"),
    "arith.truncf": _float("{0}"),
    "tt.fp_to_fp": _float("{0}"),
    "arith.sitofp": _integer_to_float("sign"),
    "arith.uitofp": _integer_to_float("zero"),
}
