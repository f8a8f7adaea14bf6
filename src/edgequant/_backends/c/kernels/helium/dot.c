#define DOT(name, A, B, load_a, load_b) \
  ASSEMBLY int64_t name(const A *a UNUSED, const B *b UNUSED, int32_t count UNUSED) { \
    __asm__("mov r12, lr\n dlstp.16 lr, r2\n mov r2, r0\n mov r3, r1\n movs r0, #0\n movs r1, #0\n" \
            "1: " load_a "\n " load_b "\n vmlaldava.s16 r0, r1, q0, q1\n letp lr, 1b\n bx r12\n"); \
  }

DOT(dot_int16_int8, int16_t, int8_t, "vldrh.16 q0, [r2], #16", "vldrb.s16 q1, [r3], #8")
DOT(dot_int16_int16, int16_t, int16_t, "vldrh.16 q0, [r2], #16", "vldrh.16 q1, [r3], #16")

ASSEMBLY int32_t dot_int8_int8(const int8_t *a UNUSED, const int8_t *b UNUSED, int32_t count UNUSED) {
  __asm__("mov r12, lr\n dlstp.8 lr, r2\n mov r2, r0\n movs r0, #0\n"
          "1: vldrb.8 q0, [r2], #16\n vldrb.8 q1, [r1], #16\n vmladava.s8 r0, q0, q1\n letp lr, 1b\n bx r12\n");
}
