#if defined(__GNUC__)
#define UNUSED __attribute__((unused))
#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#else
#define UNUSED
#define INLINE static inline
#define OUTLINE static
#endif

/* Copied into each layer that calls it, where its sizes are constants. With -fno-inline, the layers share one. */
#ifdef __NO_INLINE__
#define SPECIALIZED OUTLINE
#else
#define SPECIALIZED INLINE
#endif

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define UNROLL(times) PRAGMA(clang loop unroll_count(times))
#pragma clang diagnostic ignored "-Wpass-failed" /* Unrolling is only a wish. */
#elif defined(__GNUC__) && __GNUC__ >= 8
#define UNROLL(times) PRAGMA(GCC unroll times)
#else
#define UNROLL(times)
#endif

INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }
INLINE int8_t byte_of(uint32_t word, int byte) { return (int8_t)(word >> 8 * byte); }

INLINE int8_t saturate(int32_t value) {
#if defined(__GNUC__) && defined(__ARM_FEATURE_SAT)
  __asm__("ssat %0, #8, %1" : "=r"(value) : "r"(value));
  return (int8_t)value;
#else
  return (int8_t)least(most(value, -128), 127);
#endif
}

/* sum * multiplier / 2^bits, rounded. At 31 or 32 bits, Arm cores do it in one instruction. */
INLINE int32_t requantize(int32_t sum, int32_t multiplier, int bits, int32_t zero_point) {
  return (int32_t)(((int64_t)sum * multiplier + ((int64_t)1 << (bits - 1))) >> bits) + zero_point;
}

/* How a weighted kernel's results end. The assembler reads these too. */
#define SATURATED 0
#define SMALL 1     /* Saturated to 8 bits, from no more than 16. */
#define RECTIFIED 2 /* Saturated to 16 bits, and never negative. */

/* Its inputs and results have `size` bytes each. */
INLINE int32_t input_at(const void *x, int32_t index, int size) {
  return size == 1 ? ((const int8_t *)x)[index] : ((const int16_t *)x)[index];
}

INLINE void put_result(void *y, int32_t index, int32_t value, int size, int ending) {
  if (size == 1) ((int8_t *)y)[index] = saturate(value);
  else ((int16_t *)y)[index] = (int16_t)least(most(value, ending == RECTIFIED ? 0 : -32768), 32767);
}

/* value / 2^shift, rounded, as a result of any width. */
INLINE int32_t rescale(int64_t value, int shift, int32_t zero_point, int32_t low, int32_t high) {
  value = (((value >> (shift - 1)) + 1) >> 1) + zero_point;
  return value < low ? low : value > high ? high : (int32_t)value;
}

/* An 8-bit result is (sum + offset) * 2^shift * multiplier / 2^31 + zero_point. */
typedef struct {
  int32_t offset, shift, multiplier, zero_point;
} Scaling;

INLINE int8_t scaled(int32_t sum, const Scaling *by) {
  return saturate(requantize((sum + by->offset) * ((int32_t)1 << by->shift), 2 * by->multiplier, 32, by->zero_point));
}
