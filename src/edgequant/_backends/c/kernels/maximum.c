/* Each of `channels` results is the largest of `count` inputs that lie `channels` apart. */
SPECIALIZED void pool_maximum(int8_t *y, const int8_t *x, int32_t count, int32_t channels) {
  const int32_t lanes = (int32_t)sizeof(Lanes);
  for (int32_t done = 0; done < channels; done += lanes) {
    Lanes top = *(const Lanes *)(const void *)(x + done);
    UNROLL(4) for (int32_t i = 1; i < count; i++)
      top = larger(top, *(const Lanes *)(const void *)(x + i * channels + done));
    if (done + lanes <= channels) {
      *(Lanes *)(void *)(y + done) = top;
    } else {
      const union { Lanes all; uint32_t aligned[4]; } last = {top};
      copy_pixel(y + done, (const int8_t *)&last, channels % lanes);
    }
  }
}
