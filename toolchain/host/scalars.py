"""C types, constants and conversions for one element.

Integers are signless, as in the IR, and kept unsigned so that they wrap. Floats under 32 bits are kept as their bits.
"""

from ..ir import Type, Value

_NARROW_FLOATS = {"f16": 16, "bf16": 16, "f8E4M3FN": 8, "f8E5M2": 8}
_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "f32": 32, "f64": 64, "ptr": 64, **_NARROW_FLOATS}
_NATIVE = {"f32": "float", "f64": "double", "ptr": "ptr"}


def is_supported(element: str) -> bool:
    return element in _BITS


def is_narrow_float(element: str) -> bool:
    return element in _NARROW_FLOATS


def bit_width(element: str) -> int:
    return _BITS[element]


def byte_width(element: str) -> int:
    return max(1, _BITS[element] // 8)


def c_type(element: str) -> str:
    return _NATIVE.get(element) or f"u{8 * byte_width(element)}"


def signed(code: str, element: str) -> str:
    return f"(-(i32){code})" if element == "i1" else f"(i{_BITS[element]}){code}"


def widened(code: str, element: str) -> str:
    """A float of any width as a C float or double."""
    return f"from_{element}({code})" if element in _NARROW_FLOATS else code


def narrowed(code: str, element: str) -> str:
    """The inverse of `widened`, rounding to nearest even."""
    return f"to_{element}({code})" if element in _NARROW_FLOATS else code


def to_bits(code: str, element: str) -> str:
    if element == "ptr":
        return f"(u64){code}"
    return f"{element}_bits({code})" if element in _NATIVE else code


def from_bits(code: str, element: str) -> str:
    if element in ("f32", "f64"):
        return f"{element}_from_bits({code})"
    return f"({c_type(element)})({code})"


def constant_integer(value: Value) -> int | None:
    """Of a scalar, or of a tensor whose elements are all the same."""
    if value.producer is None or value.producer.name != "arith.constant":
        return None
    text = _constant_text(value.producer.attributes["value"])
    return int(text) if text.removeprefix("-").isdigit() else None


def _constant_text(attribute: str) -> str:
    return attribute.split(" : ")[0].removeprefix("dense<").removesuffix(">")


def literal(attribute: str, type_: Type) -> str:
    """C for a constant such as `true`, `2 : i32` or `dense<0x7F800000> : tensor<8xf32>`."""
    text, element = _constant_text(attribute), type_.element
    if text in ("true", "false"):
        return str(int(text == "true"))
    if not type_.is_float:
        return f"({c_type(element)}){int(text) % 2 ** _BITS[element]}u"
    if text.startswith("0x"):
        return from_bits(f"{text}u", element)
    code = float(text).hex()
    return f"({code})" if element == "f64" else narrowed(f"(float){code}", element)
