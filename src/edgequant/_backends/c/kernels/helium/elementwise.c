ASSEMBLY void add(int8_t *y UNUSED, const int8_t *a UNUSED, const int8_t *b UNUSED, int32_t count UNUSED,
                  const int32_t *by UNUSED) {
  __asm__("ldr r12, [sp]\n push {r4-r6, lr}\n ldm r12, {r4-r6}\n vdup.32 q2, r4\n dlstp.32 lr, r3\n"
          "1: vldrb.s32 q0, [r1], #4\n vmlas.s32 q0, q2, r6\n vldrb.s32 q1, [r2], #4\n vmla.s32 q0, q1, r5\n"
          "vshr.s32 q0, q0, #16\n vqmovnb.s16 q0, q0\n vstrb.32 q0, [r0], #4\n letp lr, 1b\n"
          "pop {r4-r6, pc}\n");
}

ASSEMBLY void multiply(int8_t *y UNUSED, const int8_t *a UNUSED, const int8_t *b UNUSED, int32_t count UNUSED,
                       const int32_t *offsets UNUSED, const Scaling *by UNUSED) {
  __asm__("push {r4-r8, lr}\n ldrd r4, r12, [sp, #24]\n ldm r12, {r5-r8}\n ldm r4, {r4, r5}\n vdup.32 q2, r7\n"
          "dlstp.32 lr, r3\n"
          "1: vldrb.s32 q0, [r1], #4\n vadd.i32 q0, q0, r4\n vldrb.s32 q1, [r2], #4\n vadd.i32 q1, q1, r5\n"
          "vmul.i32 q0, q0, q1\n vshl.s32 q0, r6\n vqrdmlash.s32 q0, q2, r8\n"
          "vqmovnb.s32 q0, q0\n vqmovnb.s16 q0, q0\n vstrb.32 q0, [r0], #4\n letp lr, 1b\n"
          "pop {r4-r8, pc}\n");
}

ASSEMBLY void look_up(void *y UNUSED, const void *x UNUSED, int32_t count UNUSED, const void *table UNUSED) {
  __asm__("mov r12, lr\n dlstp.8 lr, r2\n"
          "1: vldrb.8 q0, [r1], #16\n vldrb.u8 q1, [r3, q0]\n vstrb.8 q1, [r0], #16\n letp lr, 1b\n"
          "bx r12\n");
}
