/* Four channels at a time. The inputs of two taps are regrouped by channel, so that one instruction takes both.
   r0: the result   r1: the pixel   r2: the weights   r4-r7: sums   r3, r8-r12: inputs and weights   lr: channels left
   The stack holds the zero point, the first weight and the pixels left. */
#define DEPTHWISE_LOAD(first, second) /* Only 16-bit inputs fill a second word. */ \
  ".if .Ltap == 0\n" BY_SIZE("", "ldr " second ", [r1, #4]") "ldr " first ", [r1], #(4 * .Lsize)\n .else\n" \
  REACH("r1", ".Lat", ".Ltap * .Lrun", "4091", "0") "ldr " first ", [r1, #(.Ltap * .Lrun - .Lat)]\n" \
  BY_SIZE("", "ldr " second ", [r1, #(.Ltap * .Lrun - .Lat + 4)]") ".endif\n" SET(tap, .Ltap + 1)
#define DEPTHWISE_REGROUP(a, b) "pkhbt r10, " a ", " b ", lsl #16\n pkhtb " a ", " b ", " a ", asr #16\n"
#define DEPTHWISE_BYTES(x, w, even, odd) \
  "sxtb16 r9, " x "\n sxtb16 r3, " w "\n smlad " even ", r9, r3, " even "\n" \
  "sxtb16 r9, " x ", ror #8\n sxtb16 r3, " w ", ror #8\n smlad " odd ", r9, r3, " odd "\n"
#define DEPTHWISE_HALVES(a, b, even, odd) \
  DEPTHWISE_REGROUP(a, b) "ldr " b ", [r2], #4\n sxtb16 r3, " b "\n smlad " even ", r10, r3, " even "\n" \
  "sxtb16 r3, " b ", ror #8\n smlad " odd ", " a ", r3, " odd "\n"

#define DEPTHWISE_TWO_TAPS \
  DEPTHWISE_LOAD("r8", "r11") DEPTHWISE_LOAD("r9", "r12") \
  BY_SIZE("ldrd r11, r12, [r2], #8\n" DEPTHWISE_REGROUP("r8", "r9") \
          DEPTHWISE_BYTES("r10", "r11", "r4", "r5") DEPTHWISE_BYTES("r8", "r12", "r6", "r7"), \
          DEPTHWISE_HALVES("r8", "r9", "r4", "r5") DEPTHWISE_HALVES("r11", "r12", "r6", "r7"))
#define DEPTHWISE_ONE_TAP \
  DEPTHWISE_LOAD("r8", "r9") "ldr r11, [r2], #4\n sxtb16 r3, r11\n sxtb16 r11, r11, ror #8\n" \
  BY_SIZE("sxtb16 r9, r8, ror #8\n sxtb16 r8, r8\n smlabb r5, r9, r11, r5\n smlatt r6, r8, r3, r6", \
          "smlatb r5, r8, r11, r5\n smlabt r6, r9, r3, r6") \
  "smlabb r4, r8, r3, r4\n smlatt r7, r9, r11, r7\n"

/* Lanes past the last channel are not stored. */
#define DEPTHWISE_RESULT(lane, sum, multiplier) \
  REQUANTIZE(sum, multiplier, "r3") ".if " #lane " > ((.Lchannels - 1) & 3)\n it gt\n" \
  BY_SIZE("strbgt " sum ", [r0], #1", "strhgt " sum ", [r0], #2") \
  ".else\n" BY_SIZE("strb " sum ", [r0], #1", "strh " sum ", [r0], #2") ".endif\n"

#define DEPTHWISE(name, size_, taps_, channels_, step_, ending_) \
  ASSEMBLY void name(void *y UNUSED, const void *x UNUSED, const uint32_t *weights UNUSED, int32_t pixels UNUSED) { \
    __asm__(SET(size, size_) SET(taps, taps_) SET(channels, channels_) SET(run, channels_ * size_) \
            SET(step, step_ * size_) SET(ending, ending_) SET(tap, 0) SET(at, 4 * size_) \
            "push {r4-r11, lr}\n ldr r4, [r2], #4\n push {r2, r3}\n push {r4}\n" \
            "1: movw lr, #.Lchannels\n 2: ldm r2!, {r4-r7}\n .rept .Ltaps / 2\n" DEPTHWISE_TWO_TAPS ".endr\n" \
            ".if .Ltaps & 1\n" DEPTHWISE_ONE_TAP ".endif\n" ADD("r1", "4 * .Lsize - .Lat") \
            "ldm r2!, {r8-r11}\n ldr r3, [sp]\n subs lr, #4\n" \
            DEPTHWISE_RESULT(0, "r4", "r8") DEPTHWISE_RESULT(1, "r5", "r9") DEPTHWISE_RESULT(2, "r6", "r10") \
            DEPTHWISE_RESULT(3, "r7", "r11") "bgt 2b\n" ADD("r1", ".Lstep - ((.Lchannels + 3) & ~3) * .Lsize") \
            "ldrd r2, r3, [sp, #4]\n subs r3, #1\n str r3, [sp, #8]\n bne 1b\n add sp, #12\n pop {r4-r11, pc}\n"); \
  }
