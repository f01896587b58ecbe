"""Tensor descriptors that are made on the host, as the plain parameters that stand for them without TMA.

Triton's front end adds the shape and strides to a descriptor's parameter, and its rewrite to pointers adds them again.
"""

from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

_CAN_ROUND = "round_f32_to_tf32" in TensorDescriptor.__dataclass_fields__  # From Triton 3.7 on.


def is_descriptor_type(kind: str) -> bool:
    return kind.startswith("tensordesc<")


def parameter_types(kind: str) -> list[str]:
    """For a type such as "tensordesc<fp16[64, 32]>"."""
    element, _, block_shape = kind.removeprefix("tensordesc<").partition("[")
    rank, flags = block_shape.count(",") + 1, 2 if _CAN_ROUND else 1
    return [f"*{element}", *["i64"] * 2 * rank, *["i1"] * flags, *["i32"] * rank, *["i64"] * rank]


def parameter_values(descriptor: TensorDescriptor) -> list[Any]:
    layout, flags = [*descriptor.shape, *descriptor.strides], [descriptor.padding == "nan"]
    if _CAN_ROUND:
        flags.append(descriptor.round_f32_to_tf32)
    return [descriptor.base, *layout, *flags, *layout]
