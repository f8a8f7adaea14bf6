/* A 16-bit function, in 128 segments. Each has its own spacing of points, as close as keeps it within one step: its
   entry is the place of its first point times 16, plus the spacing's logarithm. */
INLINE int32_t curve(int16_t x, const uint32_t *segments, const int16_t *points) {
  const uint32_t place = (uint32_t)((int32_t)x + 32768), segment = segments[place >> 9], shift = segment & 15;
  const int16_t *point = points + (segment >> 4) + ((place & 511) >> shift);
  const int32_t along = (int32_t)(place & ((UINT32_C(1) << shift) - 1));
  return point[0] + ((((int32_t)point[1] - point[0]) * along + ((int32_t)1 << shift >> 1)) >> shift);
}
