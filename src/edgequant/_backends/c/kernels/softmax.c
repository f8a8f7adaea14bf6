/* 2^30 * 2^(-steps * rate / 2^shift), to 22 bits. */
INLINE uint32_t decay(int32_t steps, int32_t rate, int shift) {
  static const int32_t series[] = {-1017429, 9890111, -59377517, 257890773, -744256848, 1073741765};
  const int64_t power = (int64_t)steps * rate;
  if (power >> shift > 30) return 0;
  const int32_t fraction = (int32_t)((shift > 30 ? power >> (shift - 30) : power << (30 - shift)) & 0x3FFFFFFF);
  int32_t sum = series[0];
  UNROLL(8) for (int i = 1; i < 6; i++) sum = (int32_t)((int64_t)sum * fraction >> 30) + series[i];
  return (uint32_t)sum >> (int)(power >> shift);
}

/* 2^(59 + *shift) / total, by long division: a 64-bit divide would need the compiler's library. */
OUTLINE uint32_t reciprocal(uint64_t total, int *shift) {
  uint32_t quotient = 0, left = UINT32_C(1) << 29;
  for (*shift = 0; total >> 31; total >>= 1) ++*shift;
  for (int bit = 0; bit <= 30; bit++, left <<= 1) {
    quotient <<= 1;
    if (left >= (uint32_t)total) left -= (uint32_t)total, quotient++;
  }
  return quotient;
}
