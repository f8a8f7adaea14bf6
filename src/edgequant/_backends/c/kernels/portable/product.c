/* Convolutions and linear layers: `channels` sums of `depth` products a pixel, for pixels that lie `step` inputs apart.

   The weights start with the result's zero point. Then each TILE_CHANNELS channels have their biases, their weights
   and their multipliers. The weights go a channel at a time for each vector of inputs, and the last vectors are cut
   to whole words. Weights of fewer `bits` are those of 8 with the low bits zero: 8 / bits vectors share their bytes. */
SPECIALIZED void product_tile(void *y, const void *x, const uint32_t *weights, int32_t first, int pixels, int size,
                              int32_t depth, int32_t channels, int32_t step, int bits, int ending) {
  const int32_t zero_point = (int32_t)*weights++, words = (depth + 3) / 4, share = 8 / bits;
  const int32_t vector_words = most(VECTOR_BYTES / size / 4, 1);
  const int32_t stored = (words * TILE_CHANNELS + share - 1) / share + 2 * TILE_CHANNELS;
  const uint32_t mask = (UINT32_C(0xFF00) >> bits & 0xFF) * UINT32_C(0x01010101);
  x = (const char *)x + first * step * size;
  y = (char *)y + first * channels * size;
  for (int32_t channel = 0; channel < channels; channel++) {
    const uint32_t *tile = weights + channel / TILE_CHANNELS * stored;
    const int32_t lane = channel % TILE_CHANNELS;
    int32_t sums[TILE_PIXELS];
    UNROLL(4) for (int pixel = 0; pixel < pixels; pixel++) sums[pixel] = (int32_t)tile[lane];
    for (int32_t start = 0; start < words; start += vector_words) {
      const int32_t length = least(words - start, vector_words), vector = start / vector_words * TILE_CHANNELS;
      const uint32_t *w = tile + TILE_CHANNELS + vector / share * vector_words + lane / share * length;
      for (int32_t word = 0; word < (vector_words == 1 ? 1 : length); word++) {
        const uint32_t four = w[word] << (vector + lane) % share * bits & mask;
        UNROLL(4) for (int byte = 0; byte < 4; byte++) {
          UNROLL(4) for (int pixel = 0; pixel < pixels; pixel++)
            sums[pixel] += byte_of(four, byte) * input_at(x, pixel * step + 4 * (start + word) + byte, size);
        }
      }
    }
    const int32_t multiplier = (int32_t)tile[stored - TILE_CHANNELS + lane];
    UNROLL(4) for (int pixel = 0; pixel < pixels; pixel++) {
      const int32_t result = requantize(sums[pixel], multiplier, MULTIPLIER_BITS, zero_point);
      put_result(y, pixel * channels + channel, result, size, ending);
    }
  }
}

/* Calls have whole tiles of pixels if `tiles`, and may have `rest` pixels more. */
#define PRODUCT(name, size, depth, channels, step, bits, tiles, rest, ending) \
  OUTLINE void name(void *y, const void *x, const uint32_t *weights, int32_t pixels, void *scratch UNUSED) { \
    int32_t done = 0; \
    for (; tiles && done + TILE_PIXELS <= pixels; done += TILE_PIXELS) \
      product_tile(y, x, weights, done, TILE_PIXELS, size, depth, channels, step, bits, ending); \
    for (; rest && done < pixels; done++) \
      product_tile(y, x, weights, done, 1, size, depth, channels, step, bits, ending); \
  }
