ASSEMBLY void copy(void *to UNUSED, const void *from UNUSED, int32_t bytes UNUSED) {
  __asm__("push {r4, r5, lr}\n orr r3, r0, r1\n lsls r3, r3, #30\n bne 2f\n"
          "subs r2, #32\n blt 1f\n"
          "0:\n .rept 2\n ldm r1!, {r3, r4, r5, lr}\n stm r0!, {r3, r4, r5, lr}\n .endr\n subs r2, #32\n bge 0b\n"
          "1: adds r2, #32\n"
          "2: subs r2, #8\n blt 4f\n"
          "3:\n .rept 2\n ldr r3, [r1], #4\n str r3, [r0], #4\n .endr\n subs r2, #8\n bge 3b\n"
          "4: adds r2, #8\n beq 6f\n"
          "5: ldrb r3, [r1], #1\n strb r3, [r0], #1\n subs r2, #1\n bne 5b\n"
          "6: pop {r4, r5, pc}\n");
}

ASSEMBLY void fill(int8_t *to UNUSED, int8_t value UNUSED, int32_t bytes UNUSED) {
  __asm__("uxtb r1, r1\n mov r3, #0x01010101\n muls r1, r3, r1\n lsls r3, r0, #30\n bne 2f\n"
          "subs r2, #32\n blt 1f\n"
          "0:\n .rept 4\n strd r1, r1, [r0], #8\n .endr\n subs r2, #32\n bge 0b\n"
          "1: adds r2, #32\n"
          "2: subs r2, #4\n blt 4f\n"
          "3: str r1, [r0], #4\n subs r2, #4\n bge 3b\n"
          "4: adds r2, #4\n beq 6f\n"
          "5: strb r1, [r0], #1\n subs r2, #1\n bne 5b\n"
          "6: bx lr\n");
}

typedef struct __attribute__((may_alias)) {
  uint32_t words[4];
} Block;
#define MOVES_AS_BLOCKS(bytes) ((bytes) % 4 == 0) /* Several words at once must lie on a word boundary. */
