"""The few things that our kernels need and Triton's language lacks. The CPU backend implements them too.

Triton's vector atomics are read-modify-write operations, which PCIe may not carry between peers. So ordered loads and
stores are inline assembly. Triton runs assembly in every thread that holds a copy of an element: index these with
`thread_ids`, or several warps will each perform the access.
"""

from typing import Any

import triton
import triton.language as tl

LOAD_ASM = "{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b64 $0, 0; @p ld.{order}.{scope}.global.b64 $0, [$1]; }}"
STORE_ASM = "{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.{order}.{scope}.global.b64 [$1], $2; mov.b32 $0, 0; }}"
# Relaxed accesses to a word that carries its own tag. The register's name sets them apart from a forgotten order.
TAGGED_LOAD_ASM = "{ .reg .pred tagged; ld.relaxed.sys.global.b64 $0, [$1]; }"
TAGGED_STORE_ASM = (
    "{ .reg .pred tagged; setp.ne.b32 tagged, $3, 0; @tagged st.relaxed.sys.global.b64 [$1], $2; mov.b32 $0, 0; }"
)
TAGGED_RELOAD_ASM = (
    "{ .reg .pred tagged; .reg .b32 payload, tag; mov.b64 {payload, tag}, $2; setp.ne.b32 tagged, tag, $3; "
    "mov.b64 $0, $2; @tagged ld.relaxed.sys.global.b64 $0, [$1]; }"
)
# Plain accesses to one element, with the value in a 32-bit register whatever its width.
PLAIN_LOAD_ASM = "ld.global.u{bits} $0, [$1];"
PLAIN_STORE_ASM = "{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.u{bits} [$1], $2; mov.b32 $0, 0; }}"
PIN_ASM = "{ pmevent 0; mov.b32 $0, 0; }"
# The register's name carries a text, in hexadecimal. Nothing reads it, so ptxas drops the instruction.
NOTE_PREFIX = "thinreduce_note_"
_NOTE_ASM = "{{ .reg .b32 {name}; mad.lo.s32 {name}, $1, $2, $3; }}"
CLOCK_ASM = "mov.u64 $0, %globaltimer;"

_LOAD_ACQUIRE = tl.constexpr(LOAD_ASM.format(order="acquire", scope="sys"))
_STORE_RELEASE = tl.constexpr(STORE_ASM.format(order="release", scope="sys"))
_LOAD_TAGGED = tl.constexpr(TAGGED_LOAD_ASM)
_RELOAD_TAGGED = tl.constexpr(TAGGED_RELOAD_ASM)
_STORE_TAGGED = tl.constexpr(TAGGED_STORE_ASM)
_PIN = tl.constexpr(PIN_ASM)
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
def load_tagged(word_ptr: tl.tensor) -> tl.tensor:
    """Loads int64 words, each whole and afresh, but in no order with any other access."""
    return tl.inline_asm_elementwise(_LOAD_TAGGED, "=l,l", [word_ptr.to(tl.int64)], tl.int64, is_pure=False, pack=1)


@triton.jit
def reload_tagged(word_ptr: tl.tensor, word: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """For words that are known to have arrived. A thread loads again only if its own copy lacks the tag."""
    operands = [word_ptr.to(tl.int64), word, tag]
    return tl.inline_asm_elementwise(_RELOAD_TAGGED, "=&l,l,l,r", operands, tl.int64, is_pure=False, pack=1)


@triton.jit
def store_tagged(word_ptr: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores int64 words, each whole, but in no order with any other access. It costs no fence."""
    operands = [word_ptr.to(tl.int64), tl.cast(value, tl.int64), tl.cast(mask, tl.int32)]
    tl.inline_asm_elementwise(_STORE_TAGGED, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)


@tl.core.builtin
def load_in_place(pointers: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """Like `tl.load`, but each thread loads the elements that it will use, even if others load the same ones.

    Triton would give each element to one thread, and pass them round through shared memory, between two barriers.
    """
    dtype, word = _element_and_word(pointers)
    address = _semantic.cast(pointers, tl.int64)
    template = PLAIN_LOAD_ASM.format(bits=word.primitive_bitwidth)
    bits = tl.inline_asm_elementwise(template, "=r,l", [address], tl.uint32, False, 1, _semantic=_semantic)
    return _semantic.bitcast(_semantic.cast(bits, word), dtype)


@tl.core.builtin
def store_in_place(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, _semantic: Any = None) -> None:
    """Like `tl.store`, but every thread that holds an element stores it. For values that are few, such as scales."""
    dtype, word = _element_and_word(pointers)
    bits = _semantic.cast(_semantic.bitcast(_semantic.cast(values, dtype), word), tl.uint32)
    operands = [_semantic.cast(pointers, tl.int64), bits, _semantic.cast(mask, tl.int32)]
    template = PLAIN_STORE_ASM.format(bits=word.primitive_bitwidth)
    tl.inline_asm_elementwise(template, "=r,l,r,r", operands, tl.int32, False, 1, _semantic=_semantic)


def _element_and_word(pointers: tl.tensor) -> tuple[tl.dtype, tl.dtype]:
    dtype = pointers.dtype.element_ty
    return dtype, tl.core.get_int_dtype(dtype.primitive_bitwidth, signed=False)


@triton.jit
def keep_in_order() -> None:
    """ptxas moves no instruction past this. It would otherwise delay some loads of a batch until others had arrived.

    The instruction only ticks a performance counter. Weaker ones, such as a warp barrier, are dropped or passed.
    """
    tl.inline_asm_elementwise(_PIN, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def clock_ns() -> tl.tensor:
    """Nanoseconds since an arbitrary start. On a GPU every thread reads its own value."""
    return tl.inline_asm_elementwise(_CLOCK, "=l", [], tl.int64, is_pure=False, pack=1)


@tl.core.builtin
def note(text: Any, first: Any, second: Any, third: Any, _semantic: Any = None) -> None:
    """Only for the emulator, which records a constant text and three integers with the program's counts so far."""
    operands = [_semantic.cast(_semantic.to_tensor(each), tl.int32) for each in (first, second, third)]
    template = _NOTE_ASM.format(name=NOTE_PREFIX + tl.constexpr(text).value.encode().hex())
    tl.inline_asm_elementwise(template, "=r,r,r,r", operands, tl.int32, False, 1, _semantic=_semantic)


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
