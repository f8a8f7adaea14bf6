/* Weights of `bits` each, the first in a byte's top bits. */
INLINE const int8_t *unpack(int8_t *to, const uint8_t *packed, int32_t count, int bits) {
  const int share = 8 / bits;
  for (int32_t i = 0; i < (count + share - 1) / share; i++) {
    UNROLL(8) for (int field = 0; field < share; field++)
      to[i * share + field] = (int8_t)((int8_t)(packed[i] << field * bits) >> (8 - bits));
  }
  return to;
}
