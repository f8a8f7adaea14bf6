#if defined(__GNUC__)
typedef uint32_t __attribute__((may_alias)) Word;
#define NOT_A_CALL(pointer) __asm__("" : "+r"(pointer)) /* Or the compiler would call the library's memcpy or memset. */
#else
typedef int8_t Word;
#define NOT_A_CALL(pointer) (void)0
#endif

/* A pixel, whose size is a constant. Pixels of whole words lie on word boundaries. */
SPECIALIZED void copy_pixel(int8_t *to, const int8_t *from, int32_t bytes) {
  const int32_t size = bytes % (int32_t)sizeof(Word) ? 1 : (int32_t)sizeof(Word);
  for (const int8_t *end = from + bytes; from != end; from += size, to += size) {
    if (size == 1) *to = *from;
    else *(Word *)(void *)to = *(const Word *)(const void *)from;
    NOT_A_CALL(to);
  }
}

OUTLINE void copy(void *to, const void *from, int32_t bytes) {
  int32_t words = ((uintptr_t)to | (uintptr_t)from) % sizeof(Word) ? 0 : bytes & -(int32_t)sizeof(Word);
  copy_pixel((int8_t *)to, (const int8_t *)from, words);
  for (int8_t *next = (int8_t *)to + words; words < bytes; words++) {
    *next++ = ((const int8_t *)from)[words];
    NOT_A_CALL(next);
  }
}

OUTLINE void fill(int8_t *to, int8_t value, int32_t bytes) {
  const int32_t size = (int32_t)sizeof(Word);
  for (; (uintptr_t)to % sizeof(Word) == 0 && bytes >= size; bytes -= size, to += size) {
    *(Word *)(void *)to = (Word)((uint8_t)value * UINT32_C(0x01010101));
    NOT_A_CALL(to);
  }
  for (; bytes > 0; bytes--) {
    *to++ = value;
    NOT_A_CALL(to);
  }
}
