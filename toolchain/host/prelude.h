/* What generated kernels may call. Conversions are branch-free so that loops over them vectorize. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef char *ptr;

/* One program of a launch. */
typedef struct program {
  i32 id[3], count[3];
  /* Lets other programs run. `polls` is how often the loop has spun without doing any work. */
  void (*yield)(struct program *, u64 polls);
} program;

/* Returns 0, or the number of the assertion that failed. */
typedef i32 (*kernel_function)(program *, const u64 *arguments);

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define UNROLLED _Pragma("GCC unroll 4")
#define ROLLED _Pragma("GCC unroll 1")
#define INLINE static inline __attribute__((always_inline))
#define BITCAST(name, from, to) INLINE to name(from x) { to y; memcpy(&y, &x, sizeof y); return y; }
BITCAST(f32_from_bits, u32, float)
BITCAST(f32_bits, float, u32)
BITCAST(f64_from_bits, u64, double)
BITCAST(f64_bits, double, u64)

INLINE i32 min_i32(i32 a, i32 b) { return a < b ? a : b; }
INLINE i32 max_i32(i32 a, i32 b) { return a > b ? a : b; }
INLINE i32 magnitude_bits(float x) { return f32_bits(x) & 0x7fffffff; }

/* Narrow floats are kept as their bits, and computed on as float. */
INLINE float from_bf16(u16 x) { return f32_from_bits((u32)x << 16); }

INLINE u16 to_bf16(float x) {
  u32 bits = f32_bits(x);
  return f32_bits(x != x ? NAN : f32_from_bits(bits + 0x7fff + (bits >> 16 & 1))) >> 16;
}

INLINE u16 to_bf16_rtz(float x) { return (x != x ? 0x7fff0000u : f32_bits(x)) >> 16; }

/* The value of a magnitude with this many mantissa bits and this bias, ignoring infinity and NaN.
   A subnormal is rebuilt from a normal number, because arithmetic on subnormal floats is slow. */
INLINE float widen(u32 code, int mantissa, int bias) {
  float as_normal = f32_from_bits((code << (23 - mantissa)) + ((127 - bias) << 23));
  float as_subnormal = as_normal + as_normal - f32_from_bits((128 - bias) << 23);
  return as_subnormal < as_normal ? as_subnormal : as_normal;
}

/* The inverse, for a finite magnitude. Adding a number whose last bit weighs one step of the narrow format makes the
   hardware round to nearest even, and leaves the count of steps in the low bits. */
INLINE u32 narrow(i32 magnitude, int mantissa, int bias) {
  i32 smallest_normal = (128 - bias) << 23;
  i32 binade = max_i32(magnitude & 0x7f800000, smallest_normal);
  i32 anchor = binade + ((23 - mantissa) << 23);
  u32 steps = f32_bits(f32_from_bits(magnitude) + f32_from_bits(anchor)) - anchor;
  return steps + ((u32)(binade - smallest_normal) >> (23 - mantissa));
}

INLINE float from_f16(u16 x) {
  i32 code = x & 0x7fff;
  u32 bits = f32_bits(widen(code, 10, 15)) | (code >= 0x7c00 ? 0x7f800000 : 0);
  return f32_from_bits(bits | (u32)(x & 0x8000) << 16);
}

INLINE u16 to_f16(float x) {
  u32 code = narrow(min_i32(magnitude_bits(x), f32_bits(65536.0f)), 10, 15);
  return (x != x ? 0x7fff : code) | (f32_bits(x) >> 16 & 0x8000);
}

INLINE u16 to_f16_rtz(float x) {
  u16 nearest = to_f16(x);
  return nearest - (fabsf(from_f16(nearest)) > fabsf(x));
}

/* FP8 casts saturate, like PTX's cvt.rn.satfinite. */
INLINE float from_f8E4M3FN(u8 x) {
  i32 code = x & 0x7f;
  u32 bits = f32_bits(widen(code, 3, 7)) | (code == 0x7f ? 0x7fc00000 : 0);
  return f32_from_bits(bits | (u32)(x & 0x80) << 24);
}

INLINE u8 to_f8E4M3FN(float x) {
  u32 code = narrow(min_i32(magnitude_bits(x), f32_bits(448.0f)), 3, 7);
  return (x != x ? 0x7f : code) | (f32_bits(x) >> 24 & 0x80);
}

INLINE float from_f8E5M2(u8 x) { return from_f16(x << 8); }

INLINE u8 to_f8E5M2(float x) {
  u32 code = narrow(min_i32(magnitude_bits(x), f32_bits(57344.0f)), 2, 15);
  return (x != x ? 0x7f : code) | (f32_bits(x) >> 24 & 0x80);
}

/* Rounds to odd, so that a second rounding to a narrower float gives what a single one would. */
INLINE float round_to_odd(long double x) {
  float nearest = (float)x;
  if (x != x || nearest == x) return nearest;
  return f32_from_bits((f32_bits(nearest) - (fabsl(nearest) > fabsl(x))) | 1);
}

INLINE void prefetch(const char *start, i64 bytes, int for_writing) {
  _Pragma("GCC unroll 8")
  for (i64 offset = 0; offset < bytes; offset += 64)
    for_writing ? __builtin_prefetch(start + offset, 1) : __builtin_prefetch(start + offset);
}

INLINE int overlap(const void *a, u64 a_bytes, const void *b, u64 b_bytes) {
  return (u64)b - (u64)a < a_bytes || (u64)a - (u64)b < b_bytes;
}

/* Moves a borrowed tile into its own array. */
static __attribute__((noinline, unused)) void *own(void *array, const void *tile, u64 bytes) {
  return array == tile ? array : memcpy(array, tile, bytes);
}

INLINE u64 clock_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (u64)now.tv_sec * 1000000000u + now.tv_nsec;
}
