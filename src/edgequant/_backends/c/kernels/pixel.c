typedef uint64_t __attribute__((aligned(4), may_alias)) Pair;
typedef uint32_t __attribute__((aligned(1), may_alias)) Word;
typedef uint16_t __attribute__((aligned(1), may_alias)) Half;

/* The last piece overlaps the one before it, if it must. */
#define COPY_AS(Piece) \
  UNROLL(8) for (int32_t done = 0; done < bytes; done += (int32_t)sizeof(Piece)) { \
    int32_t at = least(done, bytes - (int32_t)sizeof(Piece)); \
    *(Piece *)(void *)(to + at) = *(const Piece *)(const void *)(from + at); \
  }

/* A pixel, whose size is a constant. Pixels of whole words lie on word boundaries. */
SPECIALIZED void copy_pixel(int8_t *to, const int8_t *from, int32_t bytes) {
  if (bytes > (MOVES_AS_BLOCKS(bytes) ? 128 : 32)) copy(to, from, bytes);
  else if (bytes >= 16 && MOVES_AS_BLOCKS(bytes)) COPY_AS(Block)
  else if (bytes >= 8 && bytes % 4 == 0) COPY_AS(Pair)
  else if (bytes >= 4) COPY_AS(Word)
  else if (bytes >= 2) COPY_AS(Half)
  else *to = *from;
}
