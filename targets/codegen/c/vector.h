/* A vector of LANES elements for each type, and what generated loops do with them.
 *
 * `lanes` is how many are in use. Memory past them is never touched; the lanes past them hold no meaning. */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define VECTOR __attribute__((ext_vector_type(LANES)))
#define CONVERT __builtin_convertvector
#define AS(type, value) __builtin_bit_cast(type, value)
#define UNROLLED _Pragma("clang loop unroll(full)")

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8, b8;
typedef unsigned short u16, f16, bf16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

/* A boolean is a byte in memory, and a lane of all ones or all zeros in a register. */
typedef i32 b8v VECTOR;
typedef _Bool bits VECTOR;
#define TEST(comparison) CONVERT(comparison, b8v)

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 broadcast_size(i64 a, i64 b) { return a == 1 ? b : a; }
/* The divisor is a size, which is zero only for a tensor that is empty. */
INLINE i64 floor_div(i64 a, i64 b) { return b > 0 ? a / b - (a % b < 0) : 0; }
INLINE i64 floor_mod(i64 a, i64 b) { return b > 0 ? a % b + (a % b < 0 ? b : 0) : 0; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE b8v lane_numbers(void) {
  b8v numbers;
  UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}
INLINE b8v first_lanes(int lanes) { return lane_numbers() < lanes; }

/* Runs the body on whole vectors, then once more on what is left. */
#define FOR_VECTORS(i, begin, end, ...)                                        \
  {                                                                            \
    const i64 i##_end = end;                                                   \
    i64 i = begin;                                                             \
    for (const int lanes = LANES; i + LANES <= i##_end; i += LANES) __VA_ARGS__ \
    if (i < i##_end) {                                                         \
      const int lanes = i##_end - i;                                           \
      __builtin_assume(lanes < LANES);                                         \
      __VA_ARGS__                                                              \
    }                                                                          \
  }

/* The same, unrolled, for ends that are constants once it is inlined. */
#define FOR_FEW_VECTORS(i, begin, end, ...)          \
  UNROLLED for (i64 i = begin; i < end; i += LANES) { \
    const int lanes = min(LANES, end - i);           \
    __VA_ARGS__                                      \
  }

/* Combines all the lanes, and leaves the result in each. */
#define ACROSS_LANES(combine, vector)                                                              \
  ({                                                                                               \
    __auto_type across = vector;                                                                   \
    UNROLLED for (int gap = LANES / 2; gap; gap /= 2) {                                            \
      __auto_type partners = across;                                                               \
      UNROLLED for (int lane = 0; lane < LANES; lane++) partners[lane] = across[lane ^ gap];       \
      across = combine(across, partners);                                                          \
    }                                                                                              \
    across;                                                                                        \
  })

/* `signed_t` is the signed integer type of the same size. */
#define NUMBER_TYPE(t, signed_t)                                                                   \
  typedef t t##v VECTOR;                                                                           \
  typedef t##v t##v_unaligned __attribute__((aligned(1), may_alias));                              \
  INLINE t##v splat_##t(t x) { return x; }                                                         \
  INLINE t##v load_one_##t(const t *p) { return *p; }                                              \
  INLINE t##v load_##t(const t *p, int lanes) {                                                    \
    if (lanes == LANES) return *(const t##v_unaligned *)p;                                         \
    return __builtin_masked_load(CONVERT(first_lanes(lanes), bits), p, splat_##t(0));              \
  }                                                                                                \
  INLINE void store_##t(t *p, t##v x, int lanes) {                                                 \
    if (lanes == LANES) *(t##v_unaligned *)p = x;                                                  \
    else if (__builtin_constant_p(lanes) && lanes == 1) *p = x[0];                                 \
    else __builtin_masked_store(CONVERT(first_lanes(lanes), bits), x, p);                          \
  }                                                                                                \
  INLINE t##v gather_##t(const t *p, i64 stride, int lanes) {                                      \
    t##v x = 0;                                                                                    \
    UNROLLED for (int lane = 0; lane < LANES; lane++) if (lane < lanes) x[lane] = p[lane * stride]; \
    return x;                                                                                      \
  }                                                                                                \
  /* Lane i of part n goes to p[i * stride + n]. */                                                \
  INLINE void interleave_##t(t *p, const t##v *parts, int count, int stride, int lanes) {          \
    UNROLLED for (int first = 0; first < stride * LANES; first += LANES) {                         \
      const b8v at = first + lane_numbers();                                                       \
      t##v x;                                                                                      \
      UNROLLED for (int i = 0; i < LANES; i++) x[i] = parts[(first + i) % stride % count][(first + i) / stride]; \
      __builtin_masked_store(CONVERT((at % stride < count) & (at < lanes * stride), bits), x, p + first); \
    }                                                                                              \
  }                                                                                                \
  INLINE t##v select_##t(b8v test, t##v a, t##v b) { return CONVERT(test, signed_t##v) ? a : b; }  \
  INLINE t##v add_##t(t##v a, t##v b) { return a + b; }                                            \
  INLINE t##v multiply_##t(t##v a, t##v b) { return a * b; }                                       \
  INLINE t##v larger_##t(t##v a, t##v b) { return a > b ? a : b; }                                 \
  INLINE t##v smaller_##t(t##v a, t##v b) { return a < b ? a : b; }                                \
  /* Bits, since clang would make a blend of a condition, for which a reduction then waits twice as long. */ \
  INLINE t##v or_nan_##t(t##v x, t##v a) { return AS(t##v, AS(signed_t##v, x) | (AS(signed_t##v, a) & (a != a))); } \
  INLINE t##v maximum_##t(t##v a, t##v b) { return or_nan_##t(larger_##t(a, b), a); }              \
  INLINE t##v minimum_##t(t##v a, t##v b) { return or_nan_##t(smaller_##t(a, b), a); }

/* Dividing by 0, or the lowest number by -1, would trap. A `check` reports the first; the second wraps. */
#define INTEGER_TYPE(t, signed_t)                                                \
  NUMBER_TYPE(t, signed_t)                                                       \
  INLINE t##v quotient_##t(t##v a, t##v b) {                                     \
    const b8v negates = TEST(b == (t)-1) & TEST(b < (t)0);                       \
    return select_##t(negates, -a, a / select_##t(negates | TEST(b == (t)0), 1, b)); \
  }

/* Adding 2 ** mantissa bits drops the fraction, with ties to even. Larger numbers have none. */
#define FLOAT_TYPE(t, signed_t, whole)                                                           \
  NUMBER_TYPE(t, signed_t)                                                                       \
  INLINE t##v round_##t(t##v x) {                                                                \
    const t##v size = __builtin_elementwise_abs(x);                                              \
    return size < whole ? __builtin_elementwise_copysign(size + whole - whole, x) : x;           \
  }                                                                                              \
  INLINE t##v floor_##t(t##v x) { return round_##t(x) > x ? round_##t(x) - 1 : round_##t(x); }

INTEGER_TYPE(i8, i8)
INTEGER_TYPE(i16, i16)
INTEGER_TYPE(i32, i32)
INTEGER_TYPE(i64, i64)
INTEGER_TYPE(u8, i8)
INTEGER_TYPE(u16, i16)
INTEGER_TYPE(u32, i32)
INTEGER_TYPE(u64, i64)
NUMBER_TYPE(f16, i16)
NUMBER_TYPE(bf16, i16)
FLOAT_TYPE(f32, i32, 0x1p23f)
FLOAT_TYPE(f64, i64, 0x1p52)

INLINE b8v splat_b8(i32 mask) { return mask; }
INLINE b8v load_one_b8(const b8 *p) { return -(*p != 0); }
INLINE b8v load_b8(const b8 *p, int lanes) { return TEST(load_u8(p, lanes) != 0); }
INLINE b8v gather_b8(const b8 *p, i64 stride, int lanes) { return TEST(gather_u8(p, stride, lanes) != 0); }
INLINE void store_b8(b8 *p, b8v x, int lanes) { store_u8(p, CONVERT(-x, u8v), lanes); }
INLINE b8v select_b8(b8v test, b8v a, b8v b) { return test ? a : b; }
INLINE b8v maximum_b8(b8v a, b8v b) { return a | b; }
INLINE b8v minimum_b8(b8v a, b8v b) { return a & b; }

INLINE i32v nearest_i32(f32v x) { return AS(i32v, x + 0x1.8p23f) - AS(i32, 0x1.8p23f); }
/* Integers that sort as the floats do, with the two zeros equal and NaN last. */
INLINE i64v order_i64(f64v x) {
  const i64v raw = AS(i64v, x), size = raw & __LONG_LONG_MAX__;
  return x != x ? __LONG_LONG_MAX__ - 1 : raw < 0 ? -size : size;
}
INLINE i32v order_i32(f32v x) {
  const i32v raw = AS(i32v, x), size = raw & __INT_MAX__;
  return x != x ? __INT_MAX__ - 1 : raw < 0 ? -size : size;
}

INLINE f32v from_bf16_f32(bf16v x) { return AS(f32v, CONVERT(x, u32v) << 16); }
INLINE bf16v to_bf16(f32v x) {
  const u32v raw = AS(u32v, x);
  return CONVERT(x != x ? raw >> 16 | 0x40 : (raw + 0x7fff + (raw >> 16 & 1)) >> 16, bf16v);
}

/* Multiplying moves the exponent, and makes normal numbers of the denormal ones. */
INLINE f32v from_f16_f32(f16v x) {
  const u32v raw = CONVERT(x, u32v), size = (raw & 0x7fff) << 13;
  return AS(f32v, (size >= 0x7c00 << 13 ? size | 0x7f800000 : AS(u32v, AS(f32v, size) * 0x1p112f)) | raw >> 15 << 31);
}

/* Adding 0.5 rounds to the spacing of the denormals. */
INLINE f16v to_f16(f32v x) {
  const u32v sign = AS(u32v, x) >> 31 << 15, size = AS(u32v, x) & 0x7fffffff;
  const u32v small = AS(u32v, AS(f32v, size) + 0.5f) - AS(u32, 0.5f);
  const u32v normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const u32v finite = size < AS(u32, 0x1p-14f) ? small : normal;
  return CONVERT(sign | (size > 0x7f800000 ? 0x7e00 : size >= AS(u32, 0x1p16f) ? 0x7c00 : finite), f16v);
}

INLINE i64v ramp(i64 first, i64 step) { return first + step * CONVERT(lane_numbers(), i64v); }
