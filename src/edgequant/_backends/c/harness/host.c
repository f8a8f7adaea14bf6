/* Runs the model once on the arena in arena.bin, and writes the arena back.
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
  FILE *file = fopen("arena.bin", "r+b");
  if (!arena || !file || fread(arena, ARENA_BYTES, 1, file) != 1) return 1;
#ifdef TRACED
  if (!(harness_file = fopen("trace.bin", "wb"))) return 1;
#endif
  RUN(arena);
  rewind(file);
  fwrite(arena, ARENA_BYTES, 1, file);
  free(arena);
  return fflush(NULL) != 0;
}
