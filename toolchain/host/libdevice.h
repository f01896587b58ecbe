/* The parts of CUDA's libdevice that libm lacks. Compiled after prelude.h. */
#include <fenv.h>

/* Compilers take the rounding mode to be fixed. Only volatile operands and results keep the arithmetic in between. */
#define OPAQUE(x) ({ volatile __typeof__((x) + 0) copy = (x); copy; })
#define ROUNDED(mode, type, code) ({ fesetround(mode); volatile type result = (code); fesetround(FE_TONEAREST); result; })

/* Of a whole number. They saturate. */
INLINE u32 nv_to_int(double x) { return x >= 0x1p31 ? INT32_MAX : x > -0x1p31 ? (i32)x : INT32_MIN; }
INLINE u32 nv_to_uint(double x) { return x >= 0x1p32 ? UINT32_MAX : x > 0 ? (u32)x : 0; }
INLINE u64 nv_to_ll(double x) { return x >= 0x1p63 ? INT64_MAX : x > -0x1p63 ? (i64)x : INT64_MIN; }
INLINE u64 nv_to_ull(double x) { return x >= 0x1p64 ? UINT64_MAX : x > 0 ? (u64)x : 0; }

static inline u64 nv_reverse_bits(u64 x) {
  u64 reversed = 0;
  for (int bit = 0; bit < 64; bit++) reversed |= (x >> bit & 1) << (63 - bit);
  return reversed;
}

static inline u32 nv_permute_bytes(u64 bytes, u32 selector) {
  u32 word = 0;
  for (int at = 0; at < 4; at++) word |= (bytes >> 8 * (selector >> 4 * at & 7) & 0xff) << 8 * at;
  return word;
}

/* The argument is reduced exactly, so that the zeros are exact. */
static inline long double nv_sinpi(long double x) {
  long double turn = remainderl(x, 2), size = fabsl(turn);
  return size == 1 ? copysignl(0, x) : copysignl(sinl(M_PIl * (size > 0.5 ? 1 - size : size)), turn);
}

static inline long double nv_cospi(long double x) { return sinl(M_PIl * (0.5 - fabsl(remainderl(x, 2)))); }

/* The power series, whose terms all have one sign. Beyond 720, a double overflows. */
static inline long double nv_bessel_i(int order, long double x) {
  long double term = order ? x / 2 : 1, sum = term;
  if (!(fabsl(x) < 720)) return term * fabsl(x) * INFINITY;
  for (int k = 1; fabsl(term) > 0x1p-70 * fabsl(sum); k++) sum += term *= x * x / (4 * k * (k + order));
  return sum;
}
#define nv_cyl_bessel_i0(x) nv_bessel_i(0, x)
#define nv_cyl_bessel_i1(x) nv_bessel_i(1, x)

/* From 25 on, the asymptotic series is the more exact. */
static inline long double nv_erfcx(long double x) {
  if (!(x > 25)) return expl(x * x) * erfcl(x);
  long double term = 1, sum = 1;
  for (int k = 1; k < 12; k++) sum += term *= (0.5 - k) / (x * x);
  return sum * M_2_SQRTPIl / (2 * x);
}

/* Newton's method on a concave function, which converges from any start: erf near zero, and log(erfc) in the tail. */
static inline long double nv_erfinv_near_zero(long double y) {
  long double x = y / M_2_SQRTPIl;
  for (int step = 0; step < 6 && x != 0; step++) x -= (erfl(x) - y) * expl(x * x) / M_2_SQRTPIl;
  return x;
}

static inline long double nv_erfcinv_in_tail(long double y) {
  long double x = sqrtl(-logl(y));
  for (int step = 0; step < 7 && y > 0; step++) x += logl(erfcl(x) / y) * nv_erfcx(x) / M_2_SQRTPIl;
  return x;
}

static inline long double nv_erfcinv(long double y) {
  return y < 0.5 ? nv_erfcinv_in_tail(y) : y > 1.5 ? -nv_erfcinv_in_tail(2 - y) : nv_erfinv_near_zero(1 - y);
}

static inline long double nv_erfinv(long double y) {
  return fabsl(y) > 0.5 ? copysignl(nv_erfcinv_in_tail(1 - fabsl(y)), y) : nv_erfinv_near_zero(y);
}
