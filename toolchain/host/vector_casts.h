/* Conversions between vectors of fp32 and of narrower floats. They match those of prelude.h but for NaN payloads.
   A narrow value lies in the low bits of its lane, and the others are undefined. */
INLINE lanes is_nan(floats x) { return (lanes)(x != x); }

/* `nan` where x is one, and elsewhere `value >> shift` or `value + term`. AVX-512 can mask the op itself. */
#if X86_LANES == 16
#define IS_NUMBER(x) __builtin_ia32_cmpps512_mask(x, x, 7, -1, CURRENT_ROUNDING)
INLINE lanes shift_or_nan(floats x, lanes value, int shift, u32 nan) {
  return (lanes)__builtin_ia32_psrldi512_mask((ints)value, shift, (ints)splat(nan), IS_NUMBER(x));
}
INLINE lanes add_or_nan(floats x, lanes value, lanes term, u32 nan) {
  return (lanes)__builtin_ia32_paddd512_mask((ints)value, (ints)term, (ints)splat(nan), IS_NUMBER(x));
}
#else
INLINE lanes shift_or_nan(floats x, lanes value, int shift, u32 nan) {
  return choose(is_nan(x), splat(nan), value >> shift);
}
INLINE lanes add_or_nan(floats x, lanes value, lanes term, u32 nan) { return (value + term) | (is_nan(x) & nan); }
#endif

INLINE floats lanes_from_bf16(lanes x) { return (floats)(x << 16); }

/* The processors' own instruction for this flushes subnormals to zero. */
INLINE lanes lanes_to_bf16(floats x) {
  lanes bits = (lanes)x;
#if X86_LANES == 16
  u16 is_odd = __builtin_ia32_ptestmd512((ints)bits, (ints)splat(0x10000), -1);
  lanes rounded = (lanes)__builtin_ia32_paddd512_mask((ints)bits, (ints)splat(0x8000), (ints)(bits + 0x7fff), is_odd);
#else
  lanes rounded = bits + 0x7fff + (bits >> 16 & 1);
#endif
  return shift_or_nan(x, rounded, 16, 0x7fc0);
}

/* To a format of `bits` bits, in which all ones is NaN. */
INLINE lanes narrow_lanes(floats x, float largest, int bits, int mantissa, int bias) {
  u32 smallest_normal = (128 - bias) << 23, shift = 23 - mantissa, sign = 1 << (bits - 1);
  lanes magnitude = min_signed((lanes)x & 0x7fffffff, splat(f32_bits(largest)));
  lanes binade = max_signed(magnitude & 0x7f800000, splat(smallest_normal));
  /* The anchor's own low bits cancel the bias. They are even, so ties still go to even. */
  lanes anchor = binade + ((shift << 23) + (-(smallest_normal >> shift) & 0xffff));
  lanes code = add_or_nan(x, (lanes)((floats)magnitude + (floats)anchor), binade >> shift, sign - 1);
  return code | ((lanes)x >> (32 - bits) & sign);
}

#if X86_LANES == 16
INLINE floats lanes_from_f16(lanes x) {
  shorts packed = __builtin_ia32_pmovdw512_mask((ints)x, (shorts){0}, -1);
  return __builtin_ia32_vcvtph2ps512_mask(packed, (floats){0}, -1, CURRENT_ROUNDING);
}
INLINE lanes lanes_to_f16(floats x) {
  return (lanes)__builtin_ia32_pmovzxwd512_mask(__builtin_ia32_vcvtps2ph512_mask(x, 0, (shorts){0}, -1), ALL);
}
#elif X86_LANES == 8
INLINE floats lanes_from_f16(lanes x) {
  lanes packed = low_halves(x, x);
  return __builtin_ia32_vcvtph2ps256(load_shorts(&packed));
}
INLINE lanes lanes_to_f16(floats x) { return (lanes)__builtin_ia32_pmovzxwd256(__builtin_ia32_vcvtps2ph256(x, 0)); }
#else
/* Positive floats have the order of their bits. The two candidates cross at the smallest normal number. */
INLINE floats lanes_from_f16(lanes x) {
  lanes as_normal = ((x & 0x7fff) << 13) + (112 << 23);
  lanes bits = min_signed(as_normal, (lanes)((floats)(as_normal + (1 << 23)) - 0x1p-14f));
  return (floats)(bits | ((lanes)((ints)bits >= 0x47800000) & 0x7f800000) | (x << 16 & 0x80000000));
}
INLINE lanes lanes_to_f16(floats x) { return narrow_lanes(x, 65536.0f, 16, 10, 15); }
#endif

/* The lane must be sign-extended. Moved into an fp16's fields, a code is its value over 256, and a copy of its sign
   lies in the exponent's top bit. The xor clears that bit, unless a NaN's carry has flipped it. */
INLINE floats lanes_from_f8E4M3FN(lanes x) {
  lanes moved = x << 7;
  return lanes_from_f16(moved ^ ((moved + 0x80) & 0x4000)) * 256.0f;
}

INLINE lanes lanes_to_f8E4M3FN(floats x) { return narrow_lanes(x, 448.0f, 8, 3, 7); }
INLINE floats lanes_from_f8E5M2(lanes x) { return lanes_from_f16(x << 8); }
INLINE lanes lanes_to_f8E5M2(floats x) { return narrow_lanes(x, 57344.0f, 8, 2, 15); }
