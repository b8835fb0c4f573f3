/* Functions on whole vectors, within a few units in the last place. NaN and infinity keep their meaning.
 *
 * The series are Taylor's, cut where the next term no longer shows. */
#pragma once
#include "vector.h"

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define ABS __builtin_elementwise_abs
#define WITH_SIGN_OF __builtin_elementwise_copysign

/* ln 2 in two parts; the first is short enough that its product with any exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 1.42860677e-6f

/* Coefficients go from the highest power down. */
#define POLYNOMIAL(t, x, ...)                                                                     \
  ({                                                                                              \
    const t terms[] = {__VA_ARGS__};                                                              \
    t##v sum = terms[0];                                                                          \
    UNROLLED for (unsigned i = 1; i < sizeof terms / sizeof *terms; i++) sum = sum * (x) + terms[i]; \
    sum;                                                                                          \
  })

INLINE f32v clamp_f32(f32v x, f32 low, f32 high) { return minimum_f32(high, maximum_f32(low, x)); }
INLINE f32v power_of_two(i32v n) { return AS(f32v, (n + 127) << 23); }

/* Splits x into n ln 2 + r, and returns exp(r) - 1. */
INLINE f32v exp_parts(f32v x, i32v *n) {
  const f32v shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
  const f32v r = x - whole * LN2_HIGH - whole * LN2_LOW;
  *n = AS(i32v, shifted) - AS(i32, 0x1.8p23f);
  return r + r * r * POLYNOMIAL(f32, r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2);
}

INLINE f32v exp_f32(f32v x) {
  i32v n;
  const f32v fraction = exp_parts(clamp_f32(x, -104, 89), &n) + 1;
  return fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* in two steps, to reach both ends */
}

/* For the weights of a softmax, where x <= 0 and the largest weight is 1. So those near denormals count as zero, and
 * the small ones need not be exact to their own last bits. The polynomial is fitted to 2 ** r, within 1e-7. */
INLINE f32v exp_of_difference(f32v x) {
  const f32v shifted = x * 1.44269504f + 0x1.8p23f, r = x * 1.44269504f - (shifted - 0x1.8p23f);
  const f32v fraction = POLYNOMIAL(f32, r, 0.00132647272f, 0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1);
  return x < -64 ? 0 : fraction * AS(f32v, (AS(i32v, shifted) + 127) << 23);
}

/* 1 / (1 + exp(-x)), in three fifths of the instructions. Beside the 1 a small exponential is nothing, and one whose
 * exponent reaches 128 may be infinite. The polynomial is the one above, for exp(r). */
INLINE f32v sigmoid_f32(f32v x) {
  const f32 magic = 0x1.8p23f + 127;
  const f32v y = clamp_f32(x, -88.5f, 20), shifted = magic - y * 1.44269504f, whole = magic - shifted;
  const f32v r = whole * LN2_HIGH - y + whole * LN2_LOW;
  const f32v fraction = POLYNOMIAL(f32, r, 0.00829031472f, 0.04189793f, 0.166676362f, 0.499991496f, 0.999999708f, 1);
  return 1 / (fraction * AS(f32v, AS(i32v, shifted) << 23) + 1);
}

INLINE f32v expm1_below_20(f32v x) {
  i32v n;
  const f32v part = exp_parts(clamp_f32(x, -20, 20), &n), scale = power_of_two(n);
  return part * scale + (scale - 1);
}

INLINE f32v expm1_f32(f32v x) { return x > 20 ? exp_f32(x) : expm1_below_20(x); }

INLINE f32v tanh_f32(f32v x) {
  const f32v grown = expm1_below_20(2 * ABS(x));
  return WITH_SIGN_OF(grown / (grown + 2), x);
}

/* A ratio of polynomials fitted for least relative error (2e-8) up to 3.92, past which erf rounds to 1. */
INLINE f32v erf_f32(f32v x) {
  const f32v z = x * x;
  const f32v above =
      POLYNOMIAL(f32, z, 2.05008668e-6f, 2.84883441e-4f, 3.76563853e-3f, 5.27487906e-2f, 0.190406938f, 1.12837915f);
  const f32v below = POLYNOMIAL(f32, z, 3.80917462e-5f, 1.16254117e-3f, 1.49692597e-2f, 0.114109311f, 0.502076496f, 1);
  return ABS(x) > 3.92f ? WITH_SIGN_OF(splat_f32(1), x) : x * above / below;
}

/* Splits a positive x into m * 2 ** n with m between the roots of 1/2 and 2, and returns m. */
INLINE f32v log_parts(f32v x, f32v *n) {
  const b8v denormal = x < 0x1p-126f;
  const i32v raw = AS(i32v, denormal ? x * 0x1p23f : x), exponent = (raw - AS(i32, 0.70710678f)) >> 23;
  *n = CONVERT(exponent - (denormal & 23), f32v);
  return AS(f32v, raw - (exponent << 23));
}

/* The logarithm where x is 0, infinite, negative or NaN, and `ordinary` elsewhere. */
INLINE f32v log_or(f32v x, f32v ordinary) {
  return x == 0 ? -INFINITE : x < 0 ? NOT_A_NUMBER : x < INFINITE ? ordinary : x;
}

INLINE f32v log_f32(f32v x) {
  f32v n;
  const f32v m = log_parts(x, &n), s = (m - 1) / (m + 1), z = s * s;
  const f32v small = 2 * s + s * z * POLYNOMIAL(f32, z, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3);
  return log_or(x, n * LN2_HIGH + (n * LN2_LOW + small));
}

/* The second term puts back what rounding 1 + x lost. */
INLINE f32v log1p_f32(f32v x) {
  const f32v sum = 1 + x;
  return log_or(sum, log_f32(sum) + (x - (sum - 1)) / sum);
}

/* In float64, since the exponent multiplies the error of the logarithm, and exact powers should come out exact. */
INLINE f32v pow_f32(f32v x, f32v y) {
  const f64 ln2 = 0.6931471805599453;
  f32v n;
  const f64v m = CONVERT(log_parts(ABS(x), &n), f64v), s = (m - 1) / (m + 1);
  const f64v log_m = s * POLYNOMIAL(f64, s * s, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2);
  const f64v log2_x = CONVERT(log_or(ABS(x), n), f64v) + log_m / ln2;
  const f64v log2_result = minimum_f64(200, maximum_f64(-200, CONVERT(y, f64v) * log2_x));
  const f64v shifted = log2_result + 0x1.8p52, r = (log2_result - (shifted - 0x1.8p52)) * ln2;
  const f64v fraction =
      POLYNOMIAL(f64, r, 1. / 362880, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1);
  const f32v size = CONVERT(fraction * AS(f64v, (AS(i64v, shifted) + 1023) << 52), f32v);

  const b8v whole = round_f32(y) == y, odd = whole & (round_f32(y / 2) != y / 2);
  const b8v one = (y == 0) | (x == 1) | ((x == -1) & (ABS(y) == INFINITE));
  return one ? 1 : (x < 0) & (x > -INFINITE) & ~whole ? NOT_A_NUMBER : odd ? WITH_SIGN_OF(size, x) : size;
}

/* x in quarter turns, less some whole turns. 2 / pi is taken 24 bits at a time, so that each product with x is exact and
 * whole turns can be dropped from it, however large x is. */
INLINE f64v quarter_turns_of(f32v x) {
  const f64 pieces[] = {0xa2f983p-24,  0x6e4e44p-48,  0x1529fcp-72,  0x2757d1p-96,
                        0xf534ddp-120, 0xc0db62p-144, 0x95993cp-168, 0x439041p-192};
  f64v quarters = 0;
  for (int i = 0; i < 8; i++) {
    const f64v part = CONVERT(x, f64v) * pieces[i];
    quarters += part - 4 * round_f64(part / 4);
  }
  return quarters;
}

/* sin(x + quarter_turns * pi / 2). Below the limit, two pieces of 2 / pi are enough, at a quarter of the work. */
INLINE f32v sine(f32v x, int quarter_turns) {
  const b8v is_large = ABS(x) > 0x1p24f;
  f64v quarters = CONVERT(x, f64v) * 0x145f306dp-29, rest = CONVERT(x, f64v) * 0x1.9391054a7f09dp-30;
  if (__builtin_expect(__builtin_reduce_or(is_large), 0))
    quarters = select_f64(is_large, quarter_turns_of(x), quarters), rest = select_f64(is_large, 0, rest);
  const f64v shifted = quarters + rest + 0x1.8p52;
  const f32v r = CONVERT((quarters - (shifted - 0x1.8p52) + rest) * 1.5707963267948966, f32v);
  const f32v z = r * r;
  const f32v sin = r + r * z * POLYNOMIAL(f32, z, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6);
  const f32v cos = POLYNOMIAL(f32, z, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -1.f / 2, 1);
  const i32v quadrant = CONVERT(AS(i64v, shifted), i32v) + quarter_turns;
  const f32v result = (quadrant & 1) != 0 ? cos : sin;
  return (quadrant & 2) != 0 ? -result : result;
}

INLINE f32v sin_f32(f32v x) { return sine(x, 0); }
INLINE f32v cos_f32(f32v x) { return sine(x, 1); }

/* Beyond 1 by the reciprocal, and beyond tan(pi / 8) by the difference from pi / 4. */
INLINE f32v atan_f32(f32v x) {
  const f32v size = ABS(x), inner = size > 1 ? 1 / size : size;
  const f32v r = inner > 0.41421356f ? (inner - 1) / (inner + 1) : inner, z = r * r;
  const f32v series = POLYNOMIAL(f32, z, 1.f / 17, -1.f / 15, 1.f / 13, -1.f / 11, 1.f / 9, -1.f / 7, 1.f / 5, -1.f / 3);
  const f32v angle = (inner > 0.41421356f ? 0.78539816f : splat_f32(0)) + (r + r * z * series);
  return WITH_SIGN_OF(size > 1 ? 1.57079633f - angle : angle, x);
}

/* The remainder with the sign of x, by taking away the divisor's doublings, each of which is exact. */
INLINE f64v fmod_f64(f64v x, f64v y) {
  for (int lane = 0; lane < LANES; lane++) {
    f64 rest = __builtin_fabs(x[lane]), divisor = __builtin_fabs(y[lane]), part = divisor;
    if (!(rest < INFINITE && divisor > 0)) rest = NOT_A_NUMBER;
    while (part <= rest / 2) part *= 2;
    for (; rest >= divisor; part /= 2) rest -= rest >= part ? part : 0;
    x[lane] = __builtin_copysign(rest, x[lane]);
  }
  return x;
}

INLINE f64v exp_parts_f64(f64v x, i64v *n) {
  const f64v shifted = x * 1.4426950408889634 + 0x1.8p52, whole = shifted - 0x1.8p52;
  const f64v r = x - whole * 0x1.62e42feep-1 - whole * 0x1.a39ef35793c76p-33;
  f64v sum = 1;
  UNROLLED for (int i = 13; i > 1; i--) sum = 1 + sum * r * (1. / i);
  *n = AS(i64v, shifted) - AS(i64, 0x1.8p52);
  return sum * r;
}

INLINE f64v power_of_two_f64(i64v n) { return AS(f64v, (n + 1023) << 52); }

INLINE f64v exp_f64(f64v x) {
  i64v n;
  const f64v fraction = exp_parts_f64(minimum_f64(710, maximum_f64(-746, x)), &n) + 1;
  return fraction * power_of_two_f64(n >> 1) * power_of_two_f64(n - (n >> 1));
}

INLINE f64v sigmoid_f64(f64v x) { return 1 / (1 + exp_f64(-x)); }

INLINE f64v expm1_f64(f64v x) {
  i64v n;
  const f64v part = exp_parts_f64(minimum_f64(40, maximum_f64(-40, x)), &n), scale = power_of_two_f64(n);
  return x > 40 ? exp_f64(x) : part * scale + (scale - 1);
}

INLINE f64v tanh_f64(f64v x) {
  const f64v grown = expm1_f64(minimum_f64(40, 2 * ABS(x)));
  return WITH_SIGN_OF(grown / (grown + 2), x);
}

INLINE f64v log_f64(f64v x) {
  const i64v denormal = CONVERT(x < 0x1p-1022, i64v), raw = AS(i64v, denormal ? x * 0x1p52 : x);
  const i64v exponent = (raw - AS(i64, 0.7071067811865476)) >> 52;
  const f64v n = CONVERT(exponent - (denormal & 52), f64v), m = AS(f64v, raw - (exponent << 52)), s = (m - 1) / (m + 1);
  f64v sum = 0;
  UNROLLED for (int i = 21; i > 0; i -= 2) sum = sum * s * s + 2. / i;
  const f64v ordinary = n * 0x1.62e42feep-1 + (n * 0x1.a39ef35793c76p-33 + s * sum);
  return x == 0 ? -__builtin_inf() : x < 0 ? __builtin_nan("") : x < __builtin_inf() ? ordinary : x;
}

INLINE f64v log1p_f64(f64v x) {
  const f64v sum = 1 + x;
  return (sum > 0) & (sum < __builtin_inf()) ? log_f64(sum) + (x - (sum - 1)) / sum : log_f64(sum);
}

INLINE f64v pow_f64(f64v x, f64v y) {
  const f64v size = exp_f64(y * log_f64(ABS(x)));
  const __auto_type whole = round_f64(y) == y;
  const __auto_type odd = whole & (round_f64(y / 2) != y / 2);
  const __auto_type one = (y == 0) | (x == 1) | ((x == -1) & (ABS(y) == __builtin_inf()));
  return one ? 1 : (x < 0) & (x > -__builtin_inf()) & ~whole ? __builtin_nan("") : odd ? WITH_SIGN_OF(size, x) : size;
}

/* pi / 2 is taken 23 bits at a time, so that each product is exact up to 2**30 quarter turns. Past that it is NaN. */
INLINE f64v sine_f64(f64v x, int quarter_turns) {
  const f64v shifted = x * 0x1.45f306dc9c883p-1 + 0x1.8p52, n = shifted - 0x1.8p52;
  const f64v r = x - n * 0x1.921fb4p0 - n * 0x1.4442dp-24 - n * 0x1.846988p-48 - n * 0x1.8cc51701b839ap-72, z = r * r;
  f64v sin = 1, cos = 1;
  UNROLLED for (int i = 18; i; i -= 2) sin = 1 - sin * z * (1. / (i * (i + 1))), cos = 1 - cos * z * (1. / (i * (i - 1)));
  const i64v quadrant = AS(i64v, shifted) + quarter_turns;
  const f64v result = (quadrant & 1) != 0 ? cos : r * sin;
  return ABS(n) < 0x1p30 ? ((quadrant & 2) != 0 ? -result : result) : __builtin_nan("");
}

INLINE f64v sin_f64(f64v x) { return sine_f64(x, 0); }
INLINE f64v cos_f64(f64v x) { return sine_f64(x, 1); }

/* A series of positive terms, so that nothing cancels. */
INLINE f64v erf_f64(f64v x) {
  const f64v size = minimum_f64(6, ABS(x)), z = size * size;
  f64v sum = 1;
  for (int i = 241; i > 1; i -= 2) sum = 1 + sum * 2 * z / i;
  return WITH_SIGN_OF(minimum_f64(1, 1.1283791670955126 * size * sum * exp_f64(-z)), x);
}

/* Integer powers, wrapping. A negative exponent gives what the real power truncates to. */
INLINE i64v pow_i64(i64v x, i64v y) {
  i64v result = (y < 0) & (x != 1) & (x != -1) ? 0 : splat_i64(1);
  for (u64v left = AS(u64v, ABS(y)); __builtin_reduce_or(left); left >>= 1, x *= x) result *= (left & 1) != 0 ? x : 1;
  return result;
}

/* SplitMix64's finalizer: each bit of the result depends on every bit of x. */
INLINE u64v scramble_u64(u64v x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
