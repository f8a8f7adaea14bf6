/* For each byte that it reads: runs the model on the arena in arena.bin, writes the arena back, and answers a byte.
   The build defines RUN and ARENA_BYTES. With TRACED, each layer's number, size and result go to trace.bin. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef TRACED
static FILE *harness_file;

static void harness_trace(int32_t layer, const void *result, int32_t bytes) {
  const int32_t head[] = {layer, bytes};
  fwrite(head, sizeof head, 1, harness_file);
  fwrite(result, 1, (size_t)bytes, harness_file);
}
#endif

#include "model.c"

int main(void) {
  void *arena = malloc(ARENA_BYTES);
  while (arena && getchar() != EOF) {
    FILE *file = fopen("arena.bin", "r+b");
    if (!file || fread(arena, ARENA_BYTES, 1, file) != 1) return 1;
#ifdef TRACED
    if (!(harness_file = fopen("trace.bin", "wb"))) return 1;
#endif
    RUN(arena);
#ifdef TRACED
    if (fclose(harness_file)) return 1;
#endif
    rewind(file);
    if (fwrite(arena, ARENA_BYTES, 1, file) != 1 || fclose(file) || putchar('.') == EOF || fflush(stdout)) return 1;
  }
  free(arena);
  return 0;
}
