/* One channel of four pixels at a time, two products an instruction. The pixels are first widened to 16 bits and
   interleaved in the scratch memory, so that one load brings a pair of inputs for each.
   r0-r3: sums   r4-r7: inputs   r8: four weights   r9: two of them   r10: the widened pixels   r11: the weights
   r12: the result   lr: a counter
   The stack holds the zero point, the scratch memory, the first weight, the pixels left and the next pixel. */
#define EACH_PIXEL(first, second, third, fourth) \
  ".if .Lpixels > 3\n" fourth "\n .endif\n .if .Lpixels > 2\n" third "\n .endif\n" \
  ".if .Lpixels > 1\n" second "\n .endif\n" first "\n"
#define BY_PIXELS(one, two, three, four) \
  ".if .Lpixels == 1\n" one "\n .elseif .Lpixels == 2\n" two "\n .elseif .Lpixels == 3\n" three "\n" \
  ".else\n" four "\n .endif\n"

/* Four inputs of each pixel, as the pairs (0, 2) and (1, 3), which is how a word of weights comes apart. */
#define PRODUCT_LOAD(a, b, c, d) \
  EACH_PIXEL("ldr " a ", [r8], #4", "ldr " b ", [r8, r9]", "ldr " c ", [r8, r9, lsl #1]", "ldr " d ", [r8, r11]")
#define PRODUCT_SPLIT(even, odd) \
  BY_SIZE("sxtb16 " even ", " odd "\n sxtb16 " odd ", " odd ", ror #8", \
          "eor " odd ", " odd ", " even ", lsr #16\n eor " even ", " even ", " odd ", lsl #16\n" \
          "eor " odd ", " odd ", " even ", lsr #16")
#define PRODUCT_WIDEN \
  "ldr r8, [sp, #16]\n ldr r10, [sp, #4]\n movw lr, #.Lwords\n" \
  ".if .Lpixels > 1\n movw r9, #.Lstep\n add r11, r9, r9, lsl #1\n .endif\n" \
  "6:\n" BY_SIZE("", PRODUCT_LOAD("r0", "r1", "r2", "r3")) PRODUCT_LOAD("r4", "r5", "r6", "r7") \
  EACH_PIXEL(PRODUCT_SPLIT("r0", "r4"), PRODUCT_SPLIT("r1", "r5"), PRODUCT_SPLIT("r2", "r6"), \
             PRODUCT_SPLIT("r3", "r7")) \
  BY_PIXELS("stm r10!, {r0, r4}", "stm r10!, {r0, r1, r4, r5}", "stm r10!, {r0-r2, r4-r6}", "stm r10!, {r0-r7}") \
  "subs lr, #1\n bne 6b\n"

/* The first products of a channel are added to its bias, which is in r0. A lone pixel loads both its pairs at once. */
#define PRODUCT_PAIR(rotation, lone_load, lone_pair) \
  "sxtb16 r9, r8" rotation "\n .if .Lbits < 8\n bic r9, r9, #((0xFF >> .Lbits) * 0x10001)\n .endif\n" \
  BY_PIXELS(lone_load, "ldm r10!, {r4, r5}", "ldm r10!, {r4-r6}", "ldm r10!, {r4-r7}") \
  ".if .Lfirst\n" EACH_PIXEL("", "smlad r1, r5, r9, r0", "smlad r2, r6, r9, r0", "smlad r3, r7, r9, r0") \
  ".else\n" EACH_PIXEL("", "smlad r1, r5, r9, r1", "smlad r2, r6, r9, r2", "smlad r3, r7, r9, r3") ".endif\n" \
  ".if .Lpixels == 1\n smlad r0, " lone_pair ", r9, r0\n .else\n smlad r0, r4, r9, r0\n .endif\n" SET(first, 0)
#define PRODUCT_WORDS(count) \
  SET(shift, 0) ".rept " count "\n" \
  ".if .Lshift\n lsl r8, r8, #.Lbits\n .else\n ldr r8, [r11], #4\n .endif\n" SET(shift, (.Lshift + .Lbits) & 7) \
  PRODUCT_PAIR("", "ldm r10!, {r4, r5}", "r4") PRODUCT_PAIR(", ror #8", "", "r5") ".endr\n"

#define PRODUCT_STORE(sum, place) BY_SIZE("strb " sum ", " place, "strh " sum ", " place)
#define PRODUCT_TILE \
  PRODUCT_WIDEN "ldrd r10, r11, [sp, #4]\n movw lr, #.Lchannels\n 2: ldr r0, [r11], #4\n" SET(first, 1) \
  ".if .Lwords > 16\n" EACH_PIXEL("", "mov r1, r0", "mov r2, r0", "mov r3, r0") SET(first, 0) \
  "push {lr}\n movw lr, #(.Lwords / 8)\n 3:\n" PRODUCT_WORDS("8") "subs lr, #1\n bne 3b\n pop {lr}\n" \
  SET(left, .Lwords & 7) ".else\n" SET(left, .Lwords) ".endif\n" \
  PRODUCT_WORDS(".Lleft") "ldr r8, [r11], #4\n ldrd r9, r10, [sp]\n" \
  EACH_PIXEL(REQUANTIZE("r0", "r8", "r9"), REQUANTIZE("r1", "r8", "r9"), REQUANTIZE("r2", "r8", "r9"), \
             REQUANTIZE("r3", "r8", "r9")) \
  ".if 3 * .Lrun < 4096\n" \
  EACH_PIXEL("", PRODUCT_STORE("r1", "[r12, #.Lrun]"), PRODUCT_STORE("r2", "[r12, #(2 * .Lrun)]"), \
             PRODUCT_STORE("r3", "[r12, #(3 * .Lrun)]")) \
  ".else\n movw r4, #.Lrun\n add r5, r12, r4\n" \
  EACH_PIXEL("", PRODUCT_STORE("r1", "[r5]"), PRODUCT_STORE("r2", "[r5, r4]"), \
             PRODUCT_STORE("r3", "[r5, r4, lsl #1]")) \
  ".endif\n" PRODUCT_STORE("r0", "[r12], #.Lsize") "subs lr, #1\n bne 2b\n"

#define PRODUCT(name, size_, depth_, channels_, step_, bits_, tiles_, rest_, ending_) \
  ASSEMBLY void name(void *y UNUSED, const void *x UNUSED, const uint32_t *weights UNUSED, int32_t pixels UNUSED, \
                     void *scratch UNUSED) { \
    __asm__(SET(size, size_) SET(channels, channels_) SET(run, channels_ * size_) SET(step, step_ * size_) \
            SET(bits, bits_) SET(tiles, tiles_) SET(rest, rest_) SET(ending, ending_) \
            SET(words, (depth_ * bits_ + 31) / 32 * 8 / bits_) \
            "push {r4-r11, lr}\n mov r12, r0\n mov r4, r1\n ldr r1, [sp, #36]\n ldr r0, [r2], #4\n push {r0-r4}\n" \
            ".if .Ltiles\n subs r3, #4\n blt 4f\n 1: str r3, [sp, #12]\n" SET(pixels, 4) PRODUCT_TILE \
            "ldrd r3, r4, [sp, #12]\n" ADD("r4", "4 * .Lstep") "str r4, [sp, #16]\n" ADD("r12", "3 * .Lrun") \
            "subs r3, #4\n bge 1b\n 4: adds r3, #4\n beq 5f\n .endif\n" \
            ".if .Lrest\n" SET(pixels, rest_) PRODUCT_TILE \
            ".endif\n 5: add sp, #20\n pop {r4-r11, pc}\n"); \
  }
