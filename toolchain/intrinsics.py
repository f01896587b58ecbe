"""The few things that a signalling kernel needs and Triton's language lacks. The CPU backend implements them too.

Triton's vector atomics are read-modify-write operations, which PCIe may not carry between peers. So ordered loads and
stores are inline assembly. Triton runs assembly in every thread that holds a copy of an element: index these with
`thread_ids`, or several warps will each perform the access.
"""

from typing import Any

import triton
import triton.language as tl

LOAD_ASM = "{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b64 $0, 0; @p ld.{order}.{scope}.global.b64 $0, [$1]; }}"
STORE_ASM = "{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.{order}.{scope}.global.b64 [$1], $2; mov.b32 $0, 0; }}"
CLOCK_ASM = "mov.u64 $0, %globaltimer;"

_LOAD_ACQUIRE = tl.constexpr(LOAD_ASM.format(order="acquire", scope="sys"))
_STORE_RELEASE = tl.constexpr(STORE_ASM.format(order="release", scope="sys"))
_CLOCK = tl.constexpr(CLOCK_ASM)


@triton.jit
def load_acquire(word_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads int64 words with acquire order at system scope. Masked-off words read as zero."""
    operands = [word_ptr.to(tl.int64), mask.to(tl.int32)]
    return tl.inline_asm_elementwise(_LOAD_ACQUIRE, "=l,l,r", operands, tl.int64, is_pure=False, pack=1)


@triton.jit
def store_release(word_ptr: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores int64 words with release order at system scope."""
    operands = [word_ptr.to(tl.int64), tl.cast(value, tl.int64), mask.to(tl.int32)]
    tl.inline_asm_elementwise(_STORE_RELEASE, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def clock_ns() -> tl.tensor:
    """Nanoseconds since an arbitrary start. On a GPU every thread reads its own value."""
    return tl.inline_asm_elementwise(_CLOCK, "=l", [], tl.int64, is_pure=False, pack=1)


@tl.core.builtin
def thread_ids(at_least: Any = 1, _semantic: Any = None) -> tl.tensor:
    """0, 1, 2, ... with an element for every thread of the program, so that no element is held by two threads.

    A reduction over it therefore spans all warps, and gives each of them the same answer.
    """
    options = _semantic.builder.options
    count = max(options.num_warps * options.warp_size, tl.constexpr(at_least).value)
    return tl.arange(0, count, _semantic=_semantic)


@tl.core.builtin
def compute_capability(_semantic: Any = None) -> tl.constexpr:
    """The capability being compiled for, such as 90. Unlike `tl.target_info`, it needs no GPU to ask."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")))
