/* Eight lanes of 32 bits. Compiled after prelude.h, whose conversions these match but for NaN payloads.
   With AVX2, builtins name the instructions that gcc would not find. The header of intrinsics is slow to parse. */
typedef u32 lanes __attribute__((vector_size(32)));
typedef i32 ints __attribute__((vector_size(32)));
typedef float floats __attribute__((vector_size(32)));

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#define HAS_BUILTIN(name) __has_builtin(name) /* Clang retires those of single instructions. */
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#define HAS_BUILTIN(name) 1
#endif

INLINE lanes splat(u32 x) { return (lanes){x, x, x, x, x, x, x, x}; }
INLINE lanes load_u32(const void *p) { lanes x; memcpy(&x, p, 32); return x; }
INLINE void store_8_u32(void *p, lanes x) { memcpy(p, &x, 32); }
#define load_i32 load_u32

#define NARROW_STORE(type) INLINE void store_8_##type(void *p, lanes x) { \
  typedef type narrow __attribute__((vector_size(8 * sizeof(type)))); \
  narrow y = __builtin_convertvector(x, narrow); \
  memcpy(p, &y, sizeof y); }
NARROW_STORE(u8)
NARROW_STORE(u16)

#if defined(__AVX2__) && !defined(__clang__) && !defined(PORTABLE_LANES)
typedef char bytes __attribute__((vector_size(16)));
typedef short shorts __attribute__((vector_size(16)));
typedef long long words __attribute__((vector_size(16)));
typedef long long wide_words __attribute__((vector_size(32)));
INLINE bytes eight_bytes(const void *p) { long long x; memcpy(&x, p, 8); return (bytes)(words){x, 0}; }
INLINE shorts eight_shorts(const void *p) { shorts x; memcpy(&x, p, 16); return x; }
INLINE lanes load_u8(const void *p) { return (lanes)__builtin_ia32_pmovzxbd256(eight_bytes(p)); }
INLINE lanes load_i8(const void *p) { return (lanes)__builtin_ia32_pmovsxbd256(eight_bytes(p)); }
INLINE lanes load_u16(const void *p) { return (lanes)__builtin_ia32_pmovzxwd256(eight_shorts(p)); }
INLINE lanes load_i16(const void *p) { return (lanes)__builtin_ia32_pmovsxwd256(eight_shorts(p)); }

/* The packing instructions work within each half of a vector, so a shuffle puts the parts in order. */
#define PACK(a, b, mask) __builtin_ia32_packusdw256((ints)(a & mask), (ints)(b & mask))
INLINE void store_16_u16(void *p, lanes a, lanes b) {
  store_8_u32(p, (lanes)__builtin_ia32_permdi256((wide_words)PACK(a, b, 0xffff), 0xd8));
}
INLINE void store_32_u8(void *p, lanes a, lanes b, lanes c, lanes d) {
  lanes x = (lanes)__builtin_ia32_packuswb256(PACK(a, b, 0xff), PACK(c, d, 0xff));
  store_8_u32(p, SHUFFLE(x, x, 0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE lanes choose(lanes mask, lanes a, lanes b) {
  return (lanes)__builtin_ia32_blendvps256((floats)b, (floats)a, (floats)mask);
}
#define EXTREME(name, instruction, type, operator) \
  INLINE lanes name(lanes a, lanes b) { return (lanes)__builtin_ia32_##instruction##256((ints)a, (ints)b); }
#else
#define NARROW_LOAD(type) INLINE lanes load_##type(const void *p) { \
  type x __attribute__((vector_size(8 * sizeof(type)))); \
  memcpy(&x, p, sizeof x); \
  return __builtin_convertvector(x, lanes); }
NARROW_LOAD(u8)
NARROW_LOAD(i8)
NARROW_LOAD(u16)
NARROW_LOAD(i16)

INLINE void store_16_u16(void *p, lanes a, lanes b) { store_8_u16(p, a), store_8_u16((ptr)p + 16, b); }
INLINE void store_32_u8(void *p, lanes a, lanes b, lanes c, lanes d) {
  store_8_u8(p, a), store_8_u8((ptr)p + 8, b), store_8_u8((ptr)p + 16, c), store_8_u8((ptr)p + 24, d);
}

INLINE lanes choose(lanes mask, lanes a, lanes b) { return (mask & a) | (~mask & b); }
#define EXTREME(name, instruction, type, operator) \
  INLINE lanes name(lanes a, lanes b) { return choose((lanes)((type)a operator (type)b), a, b); }
#endif

EXTREME(max_signed, pmaxsd, ints, >)
EXTREME(min_signed, pminsd, ints, <)
EXTREME(max_unsigned, pmaxud, lanes, >)
EXTREME(min_unsigned, pminud, lanes, <)

INLINE floats fused_multiply_add(floats a, floats b, floats c) {
#if defined(__FMA__) && HAS_BUILTIN(__builtin_ia32_vfmaddps256) && !defined(PORTABLE_LANES)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  for (int lane = 0; lane < 8; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

INLINE lanes is_nan(floats x) { return (lanes)(x != x); }

INLINE floats lanes_from_bf16(lanes x) { return (floats)(x << 16); }

INLINE lanes lanes_to_bf16(floats x) {
  lanes bits = (lanes)x;
  return choose(is_nan(x), splat(0x7fc00000), bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Of a code that has been moved up so that its sign is the lane's. Between positive floats, the order of the integers
   is theirs. The two candidates cross at the smallest normal number. */
INLINE lanes widen_lanes(lanes top, int exponent, int bias) {
  lanes as_normal = ((top & 0x7fffffff) >> (8 - exponent)) + ((127 - bias) << 23);
  floats as_subnormal = (floats)(as_normal + (1 << 23)) - f32_from_bits((128 - bias) << 23);
  return min_signed(as_normal, (lanes)as_subnormal);
}

INLINE lanes narrow_lanes(floats x, float largest, int mantissa, int bias) {
  u32 smallest_normal = (128 - bias) << 23, shift = 23 - mantissa;
  lanes magnitude = min_signed((lanes)x & 0x7fffffff, splat(f32_bits(largest)));
  lanes binade = max_signed(magnitude & 0x7f800000, splat(smallest_normal));
  /* The anchor's own low bits cancel the bias. They are even, so ties still go to even. */
  lanes anchor = binade + ((shift << 23) + (-(smallest_normal >> shift) & 0xffff));
  return (lanes)((floats)magnitude + (floats)anchor) + (binade >> shift);
}

INLINE floats lanes_from_f16(lanes x) {
  lanes top = x << 16, bits = widen_lanes(top, 5, 15);
  return (floats)(bits | ((lanes)((ints)bits >= 0x47800000) & 0x7f800000) | (top & 0x80000000));
}

INLINE lanes lanes_to_f16(floats x) {
  return (narrow_lanes(x, 65536.0f, 10, 15) | is_nan(x) >> 17) | ((lanes)x >> 16 & 0x8000);
}

INLINE floats lanes_from_f8E4M3FN(lanes x) {
  lanes top = x << 24, bits = widen_lanes(top, 4, 7);
  return (floats)(bits | (lanes)((ints)bits > 0x43e00000) >> 1 | (top & 0x80000000));
}

INLINE lanes lanes_to_f8E4M3FN(floats x) {
  return (narrow_lanes(x, 448.0f, 3, 7) | is_nan(x) >> 25) | ((lanes)x >> 24 & 0x80);
}

INLINE floats lanes_from_f8E5M2(lanes x) { return lanes_from_f16(x << 8); }

INLINE lanes lanes_to_f8E5M2(floats x) {
  return (narrow_lanes(x, 57344.0f, 2, 15) | is_nan(x) >> 25) | ((lanes)x >> 24 & 0x80);
}
