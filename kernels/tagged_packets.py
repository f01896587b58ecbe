"""A packet as 32-bit words, for `send_tagged`. It is a tuple of parts, each with a word for every run of 8 values.

The codes of a run fill one word in each of the first parts, so a thread packs only codes that it holds, and a warp
writes consecutive words. In each further part, all runs of a group share the word that holds their scale, or one of
their named values.
"""

import triton
import triton.language as tl


@triton.jit
def word_offsets(index: tl.tensor, WIRE: tl.constexpr, after: tl.tensor = 0) -> tl.tuple:
    """Those of packet number `index` in an inbox, `after` so many other words."""
    runs: tl.constexpr = WIRE.TILE // 8
    start, run = after + index * WIRE.TAGGED_WORDS, tl.arange(0, runs)
    offsets: tl.tuple = ()
    for plane in tl.static_range(tl.constexpr(WIRE.WORDS_PER_RUN)):
        offsets += (start + plane * runs + run,)
    for part in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        offsets += (start + WIRE.SECTIONS[part].FIRST_WORD + run // (runs // WIRE.SECTIONS[part].COUNT),)
    return offsets


@triton.jit
def to_words(packet: tl.tuple, WIRE: tl.constexpr) -> tl.tuple:
    planes, shifts = _places_in_run(WIRE)
    bits = tl.reshape(_to_bits(packet[0]), (WIRE.TILE // 8, 8)) << shifts
    words: tl.tuple = ()
    for plane in tl.static_range(tl.constexpr(WIRE.WORDS_PER_RUN)):
        words += (tl.sum(tl.where(planes == plane, bits, 0), 1),)
    for part in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        words += (_regrouped(tl.ravel(_to_bits(packet[1 + part])), WIRE.TILE // 8, WIRE),)
    return words


@triton.jit
def from_words(words: tl.tuple, WIRE: tl.constexpr) -> tl.tuple:
    planes, shifts = _places_in_run(WIRE)
    bits = words[0][:, None]
    for plane in tl.static_range(1, tl.constexpr(WIRE.WORDS_PER_RUN)):
        bits = tl.where(planes == plane, words[plane][:, None], bits)
    codes = _from_bits(tl.reshape(bits >> shifts, (WIRE.ROWS, WIRE.GROUP)), WIRE.CODE_DTYPE)
    if WIRE.TAGGED_BITS == 4:
        codes &= 15
    packet: tl.tuple = (codes,)
    for part in tl.static_range(tl.constexpr(WIRE.SECTION_COUNT)):
        own = _regrouped(words[WIRE.WORDS_PER_RUN + part], WIRE.SECTIONS[part].COUNT, WIRE)
        packet += (tl.reshape(_from_bits(own, WIRE.SECTIONS[part].DTYPE), WIRE.SECTIONS[part].SHAPE),)
    return packet


@triton.jit
def _regrouped(words: tl.tensor, COUNT: tl.constexpr, WIRE: tl.constexpr) -> tl.tensor:
    """From a word for each equal part of the tile to one for each of `COUNT` parts, in the layout of the codes."""
    everywhere = tl.broadcast_to(words[:, None], (words.shape[0], WIRE.TILE // words.shape[0]))
    return tl.max(tl.reshape(everywhere, (COUNT, WIRE.TILE // COUNT)), 1)


@triton.jit
def _places_in_run(WIRE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The plane of each of a run's codes, and its lowest bit there."""
    bit = tl.arange(0, 8)[None, :] * WIRE.TAGGED_BITS
    return bit // 32, bit % 32


@triton.jit
def _to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(_unsigned(values.dtype), bitcast=True).to(tl.int32)


@triton.jit
def _from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return bits.to(_unsigned(DTYPE)).to(DTYPE, bitcast=True)


@triton.constexpr_function
def _unsigned(dtype: tl.dtype) -> tl.dtype:
    return tl.core.get_int_dtype(dtype.primitive_bitwidth, signed=False)
