/* Four products a round. `four` leaves two pairs of each side in r4, r5 and r6, r7. */
#define DOT(name, Sum, A, B, four, one) \
  ASSEMBLY Sum name(const A *a UNUSED, const B *b UNUSED, int32_t count UNUSED) { \
    __asm__("push {r4-r7, lr}\n mov r3, r0\n mov r12, r1\n movs r0, #0\n movs r1, #0\n subs r2, #4\n blt 2f\n" \
            "1: " four "smlald r0, r1, r4, r6\n smlald r0, r1, r5, r7\n subs r2, #4\n bge 1b\n" \
            "2: adds r2, #4\n beq 4f\n" \
            "3: " one "smlal r0, r1, r4, r6\n subs r2, #1\n bne 3b\n" \
            "4: pop {r4-r7, pc}\n"); \
  }
#define DOT_BYTES(from, even, odd) \
  "ldr " odd ", [" from "], #4\n sxtb16 " even ", " odd "\n sxtb16 " odd ", " odd ", ror #8\n"

DOT(dot_int8_int8, int32_t, int8_t, int8_t, DOT_BYTES("r3", "r4", "r5") DOT_BYTES("r12", "r6", "r7"),
    "ldrsb r4, [r3], #1\n ldrsb r6, [r12], #1\n")
DOT(dot_int16_int8, int64_t, int16_t, int8_t,
    "ldr r5, [r3], #4\n ldr r6, [r3], #4\n pkhbt r4, r5, r6, lsl #16\n pkhtb r5, r6, r5, asr #16\n"
    DOT_BYTES("r12", "r6", "r7"),
    "ldrsh r4, [r3], #2\n ldrsb r6, [r12], #1\n")
DOT(dot_int16_int16, int64_t, int16_t, int16_t,
    "ldr r4, [r3], #4\n ldr r5, [r3], #4\n ldr r6, [r12], #4\n ldr r7, [r12], #4\n",
    "ldrsh r4, [r3], #2\n ldrsh r6, [r12], #2\n")
