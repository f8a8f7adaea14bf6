/* How a kernel moves over images. Only the last `rows_held` rows of the input are in memory, as a ring. */
typedef struct {
  int32_t images, height, width, pixel_bytes, rows_held, out_height;
  int32_t kernel_height, kernel_width, stride_down, stride_across, dilation_down, dilation_across, top, left;
  int8_t padding;
} Window;

/* `count` columns of the input, `spacing` apart, each as tall as the kernel and with its padding written out. */
SPECIALIZED void gather_columns(const Window *w, int8_t *to, const int8_t *input, int32_t row, int32_t first,
                                int32_t spacing, int32_t count) {
  const int32_t column_bytes = w->kernel_height * w->pixel_bytes, image = w->images > 1 ? row / w->out_height : 0;
  const int32_t top = (row - image * w->out_height) * w->stride_down - w->top;
  const int32_t begin = w->left && first < 0 ? least((spacing - 1 - first) / spacing, count) : 0;
  const int32_t end = most(least((w->width - first + spacing - 1) / spacing, count), begin);
  if (top < 0 || top + (w->kernel_height - 1) * w->dilation_down >= w->height) {
    fill(to, w->padding, count * column_bytes);
  } else {
    if (begin) fill(to, w->padding, begin * column_bytes);
    if (end < count) fill(to + end * column_bytes, w->padding, (count - end) * column_bytes);
  }
  if (begin == end) return;
  const int32_t from_step = spacing * w->pixel_bytes;
  input += (first + begin * spacing) * w->pixel_bytes;
  to += begin * column_bytes;
  for (int32_t tap = 0; tap < w->kernel_height; tap++, to += w->pixel_bytes) {
    uint32_t y = (uint32_t)(top + tap * w->dilation_down);
    if (y >= (uint32_t)w->height) continue;
    y = w->rows_held < w->height ? y % (uint32_t)w->rows_held : y + (uint32_t)(image * w->height);
    const int8_t *from = input + y * (uint32_t)(w->width * w->pixel_bytes);
    if (w->kernel_height == 1 && spacing == 1) {
      copy(to, from, (end - begin) * w->pixel_bytes);
      continue;
    }
    int8_t *next = to;
    int32_t left = end - begin;
    for (; w->pixel_bytes <= 16 && w->width > 8 && left >= 4; left -= 4) {
      UNROLL(4) for (int i = 0; i < 4; i++, next += column_bytes, from += from_step)
        copy_pixel(next, from, w->pixel_bytes);
    }
    for (; left; left--, next += column_bytes, from += from_step) copy_pixel(next, from, w->pixel_bytes);
  }
}

/* What `pixels` outputs of one row read, column by column. Each output's inputs then lie together, with no border to
   test for, and neighbours share the columns that they have in common. */
SPECIALIZED void gather(const Window *w, void *window, const void *input, int32_t row, int32_t column, int32_t pixels) {
  const int32_t first = column * w->stride_across - w->left;
  int8_t *to = (int8_t *)window;
  if (w->kernel_width == 1) {
    gather_columns(w, to, (const int8_t *)input, row, first, w->stride_across, pixels);
  } else if (w->dilation_across == 1) {
    gather_columns(w, to, (const int8_t *)input, row, first, 1, (pixels - 1) * w->stride_across + w->kernel_width);
  } else {
    for (int32_t pixel = 0; pixel < pixels; pixel++, to += w->kernel_width * w->kernel_height * w->pixel_bytes)
      gather_columns(w, to, (const int8_t *)input, row, first + pixel * w->stride_across, w->dilation_across,
                     w->kernel_width);
  }
}
