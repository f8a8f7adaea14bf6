/* Weights lie in the order that the loops read them. */
enum { TILE_PIXELS = 4, TILE_CHANNELS = 1, VECTOR_BYTES = 4, DEPTHWISE_LANES = 4, MULTIPLIER_BITS = 32 };

INLINE int32_t depthwise_bias(const uint32_t *words, int lane, int taps UNUSED, int size UNUSED) {
  return (int32_t)words[lane];
}
INLINE int8_t depthwise_weight(const uint32_t *words, int lane, int tap, int taps UNUSED) {
  return byte_of(words[tap], lane);
}
INLINE int depthwise_multiplier_at(int lane) { return lane; }
