/* For the DSP extension of Cortex-M4, M7 and M33. Elsewhere, plain C twins of its kernels give the same bits. */
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_DSP) && !defined(__ARM_BIG_ENDIAN)
#define TUNED
#define REQUANTIZE(sum, multiplier, zero_point) \
  "smmlar " sum ", " sum ", " multiplier ", " zero_point "\n" \
  ".if .Lending == " TEXT(RECTIFIED) "\n usat " sum ", #15, " sum "\n" \
  ".else\n ssat " sum ", #(8 * .Lsize), " sum "\n .endif\n"
#endif

/* Weights lie in the order that the tuned loops read them. */
enum { TILE_PIXELS = 4, TILE_CHANNELS = 1, VECTOR_BYTES = 4, DEPTHWISE_LANES = 4, MULTIPLIER_BITS = 32 };

INLINE int32_t depthwise_bias(const uint32_t *words, int lane, int taps UNUSED, int size UNUSED) {
  return (int32_t)words[lane];
}
INLINE int8_t depthwise_weight(const uint32_t *words, int lane, int tap, int taps) {
  if (tap == taps / 2 * 2) return byte_of(words[tap], lane);
  return byte_of(words[(tap & ~1) + lane / 2], (tap & 1) * 2 + lane % 2); /* A word holds two taps of two lanes. */
}
INLINE int depthwise_multiplier_at(int lane) { return lane; }
