typedef Block Lanes;
INLINE Lanes larger(Lanes a, Lanes b) {
  __asm__("vmax.s8 %q0, %q0, %q1" : "+w"(a) : "w"(b));
  return a;
}

ASSEMBLY void pool_sum(int8_t *y UNUSED, const int8_t *x UNUSED, int32_t count UNUSED, int32_t channels UNUSED,
                       const Scaling *by UNUSED) {
  __asm__("ldr r12, [sp]\n push {r4-r9, lr}\n ldm r12, {r6-r9}\n vdup.32 q2, r8\n mov r4, r3\n"
          "1: vdup.32 q0, r6\n mov r5, r1\n dls lr, r2\n"
          "2: vldrb.s32 q1, [r5]\n add r5, r3\n vadd.i32 q0, q0, q1\n le lr, 2b\n"
          "vshl.s32 q0, r7\n vqrdmlash.s32 q0, q2, r9\n vqmovnb.s32 q0, q0\n vqmovnb.s16 q0, q0\n"
          "vctp.32 r4\n vpst\n vstrbt.32 q0, [r0], #4\n adds r1, #4\n subs r4, #4\n bgt 1b\n"
          "pop {r4-r9, pc}\n");
}
