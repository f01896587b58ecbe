/* A vector of 32-bit lanes: its loads, stores and the ops that C lacks. Compiled after prelude.h.
   Builtins name the instructions that gcc would not find. The header of intrinsics is slow to parse. */
#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define LANES 16
#else
#define LANES 8
#endif

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(__clang__) && !defined(PORTABLE_LANES)
#define X86_LANES LANES
#else
#define X86_LANES 0
#endif

#define VECTOR(type, count) type __attribute__((vector_size((count) * sizeof(type))))
typedef VECTOR(u32, LANES) lanes;
typedef VECTOR(i32, LANES) ints;
typedef VECTOR(float, LANES) floats;
typedef VECTOR(short, LANES) shorts;

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

INLINE lanes splat(u32 x) { return (lanes){0} + x; }
INLINE lanes load_u32(const void *p) { lanes x; memcpy(&x, p, sizeof x); return x; }
#define load_i32 load_u32

/* store_N_type narrows N vectors, which go to consecutive memory. */
INLINE void store_1_u32(void *p, lanes x) { memcpy(p, &x, sizeof x); }
#define NARROW_STORE(type) INLINE void store_1_##type(void *p, lanes x) { \
  typedef VECTOR(type, LANES) narrow; \
  narrow y = __builtin_convertvector(x, narrow); \
  memcpy(p, &y, sizeof y); }
NARROW_STORE(u8)
NARROW_STORE(u16)

#if X86_LANES
typedef VECTOR(char, 16) bytes;
typedef VECTOR(long long, 2) words;
INLINE shorts load_shorts(const void *p) { shorts x; memcpy(&x, p, sizeof x); return x; }
#endif

#if X86_LANES == 16
/* The last two arguments of most builtins are the value of lanes that are masked off, and the mask. */
#define ALL (ints){0}, -1
#define CURRENT_ROUNDING 4
INLINE bytes load_bytes(const void *p) { bytes x; memcpy(&x, p, 16); return x; }
INLINE lanes load_u8(const void *p) { return (lanes)__builtin_ia32_pmovzxbd512_mask(load_bytes(p), ALL); }
INLINE lanes load_i8(const void *p) { return (lanes)__builtin_ia32_pmovsxbd512_mask(load_bytes(p), ALL); }
INLINE lanes load_u16(const void *p) { return (lanes)__builtin_ia32_pmovzxwd512_mask(load_shorts(p), ALL); }
INLINE lanes load_i16(const void *p) { return (lanes)__builtin_ia32_pmovsxwd512_mask(load_shorts(p), ALL); }

/* Each vector fills its own bytes of every 128 bits, and one shuffle then puts the parts in order. */
typedef VECTOR(char, 64) wide_bytes;
typedef VECTOR(u64, 8) wide_words;
INLINE lanes pick_bytes(lanes x, u64 which, lanes others, u64 place) {
  wide_bytes order = (wide_bytes)((wide_words){0} + which);
  return (lanes)__builtin_ia32_pshufb512_mask((wide_bytes)x, order, (wide_bytes)others, place);
}
INLINE void store_2_u16(void *p, lanes a, lanes b) {
  u64 low_halves = 0x0d0c090805040100;
  lanes x = pick_bytes(b, low_halves, pick_bytes(a, low_halves, a, -1), 0xff00ff00ff00ff00);
  store_1_u32(p, (lanes)__builtin_shuffle((wide_words)x, (wide_words){0, 2, 4, 6, 1, 3, 5, 7}));
}
INLINE void store_4_u8(void *p, lanes a, lanes b, lanes c, lanes d) {
  u64 low_bytes = 0x0c0804000c080400, first = 0x000f000f000f000f;
  lanes x = pick_bytes(b, low_bytes, pick_bytes(a, low_bytes, a, -1), first << 4);
  x = pick_bytes(d, low_bytes, pick_bytes(c, low_bytes, x, first << 8), first << 12);
  store_1_u32(p, SHUFFLE(x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
}

INLINE floats fused_multiply_add(floats a, floats b, floats c) {
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, CURRENT_ROUNDING);
}
#define EXTREME(name, instruction, type, operator) \
  INLINE lanes name(lanes a, lanes b) { return (lanes)__builtin_ia32_##instruction##512_mask((ints)a, (ints)b, ALL); }

#elif X86_LANES == 8
INLINE bytes load_bytes(const void *p) { long long x; memcpy(&x, p, 8); return (bytes)(words){x, 0}; }
INLINE lanes load_u8(const void *p) { return (lanes)__builtin_ia32_pmovzxbd256(load_bytes(p)); }
INLINE lanes load_i8(const void *p) { return (lanes)__builtin_ia32_pmovsxbd256(load_bytes(p)); }
INLINE lanes load_u16(const void *p) { return (lanes)__builtin_ia32_pmovzxwd256(load_shorts(p)); }
INLINE lanes load_i16(const void *p) { return (lanes)__builtin_ia32_pmovsxwd256(load_shorts(p)); }

/* The packing instructions work within each half of a vector, so a shuffle puts the parts in order. */
typedef VECTOR(long long, 4) wide_words;
#define PACK(a, b, mask) __builtin_ia32_packusdw256((ints)(a & mask), (ints)(b & mask))
INLINE lanes low_halves(lanes a, lanes b) {
  return (lanes)__builtin_ia32_permdi256((wide_words)PACK(a, b, 0xffff), 0xd8);
}
INLINE void store_2_u16(void *p, lanes a, lanes b) { store_1_u32(p, low_halves(a, b)); }
INLINE void store_4_u8(void *p, lanes a, lanes b, lanes c, lanes d) {
  lanes x = (lanes)__builtin_ia32_packuswb256(PACK(a, b, 0xff), PACK(c, d, 0xff));
  store_1_u32(p, SHUFFLE(x, x, 0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE floats fused_multiply_add(floats a, floats b, floats c) { return __builtin_ia32_vfmaddps256(a, b, c); }
#define EXTREME(name, instruction, type, operator) \
  INLINE lanes name(lanes a, lanes b) { return (lanes)__builtin_ia32_##instruction##256((ints)a, (ints)b); }

#else
#define NARROW_LOAD(type) INLINE lanes load_##type(const void *p) { \
  VECTOR(type, LANES) x; \
  memcpy(&x, p, sizeof x); \
  return __builtin_convertvector(x, lanes); }
NARROW_LOAD(u8)
NARROW_LOAD(i8)
NARROW_LOAD(u16)
NARROW_LOAD(i16)

INLINE void store_2_u16(void *p, lanes a, lanes b) { store_1_u16(p, a), store_1_u16(p + 2 * LANES, b); }
INLINE void store_4_u8(void *p, lanes a, lanes b, lanes c, lanes d) {
  store_1_u8(p, a), store_1_u8(p + LANES, b), store_1_u8(p + 2 * LANES, c), store_1_u8(p + 3 * LANES, d);
}

INLINE floats fused_multiply_add(floats a, floats b, floats c) {
  for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
  return c;
}
#define EXTREME(name, instruction, type, operator) \
  INLINE lanes name(lanes a, lanes b) { return choose((lanes)((type)a operator (type)b), a, b); }
#endif

INLINE lanes choose(lanes mask, lanes a, lanes b) {
#if X86_LANES == 8
  return (lanes)__builtin_ia32_blendvps256((floats)b, (floats)a, (floats)mask);
#else
  return (mask & a) | (~mask & b);
#endif
}

/* A bit for each lane that is not zero. */
INLINE u64 lane_bits(lanes x) {
#if X86_LANES == 16
  return (u16)__builtin_ia32_ptestmd512((ints)x, (ints)x, -1);
#elif X86_LANES == 8
  return __builtin_ia32_movmskps256((floats)(x != 0));
#else
  u64 bits = 0;
  for (int lane = 0; lane < LANES; lane++) bits |= (u64)(x[lane] != 0) << lane;
  return bits;
#endif
}

EXTREME(max_signed, pmaxsd, ints, >)
EXTREME(min_signed, pminsd, ints, <)
EXTREME(max_unsigned, pmaxud, lanes, >)
EXTREME(min_unsigned, pminud, lanes, <)
