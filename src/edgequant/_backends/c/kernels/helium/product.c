/* Four channels of two pixels at a time, a vector of products an instruction. The eight sums take every even register.
   r1, r3: the pixels   r5: the result   r7: the weights   r9: channels left   r11: the zero point, or a counter
   q0, q1, q4, q5: inputs   q2, q3: weights, then results   q6: the mask of a narrow weight   q7: biases
   The stack holds the first weight, the pixels left and the zero point. .Lat is the place in a pixel, in bytes. */
#define IF_PAIR(code) ".if .Lpixels == 2\n" code "\n .endif\n"

#define PRODUCT_WEIGHTS(reg) BY_SIZE("vldrb.8 " reg ", [r7], #.Lwidth", "vldrb.s16 " reg ", [r7], #.Lwidth")
#define PRODUCT_SUM(op, sum, x) BY_SIZE(op ".s8 " sum ", " x ", q3", op ".s16 " sum ", " x ", q3")
#define PRODUCT_CHANNEL(op, lane, x0, x1, sum0, sum1) \
  ".if .Lbits == 8\n" PRODUCT_WEIGHTS("q3") ".else\n" SET(shift, lane * .Lbits & 7) \
  ".if .Lshift == 0\n" PRODUCT_WEIGHTS("q2") "vand q3, q2, q6\n" \
  ".else\n vshl.i8 q3, q2, #.Lshift\n .if .Lshift + .Lbits < 8\n vand q3, q3, q6\n .endif\n .endif\n" \
  BY_SIZE("", "vmovlb.s8 q3, q3") ".endif\n" \
  PRODUCT_SUM(op, sum0, x0) IF_PAIR(PRODUCT_SUM(op, sum1, x1))

#define PRODUCT_VECTOR(op, x0, x1) \
  SET(width, 16 / .Lsize) ".if .Lbytes - .Lat < 16\n" SET(width, ((.Lbytes - .Lat) / .Lsize + 3) & ~3) ".endif\n" \
  PRODUCT_CHANNEL(op, 0, x0, x1, "r0", "r8") PRODUCT_CHANNEL(op, 1, x0, x1, "r2", "r10") \
  PRODUCT_CHANNEL(op, 2, x0, x1, "r4", "r12") PRODUCT_CHANNEL(op, 3, x0, x1, "r6", "lr") SET(at, .Lat + 16)

/* Lanes past the pixel's end load as zero, so the last vector of weights need not be stored whole. */
#define PRODUCT_MASK ".if .Lbytes & 15\n movs r0, #(.Lbytes & 15)\n vctp.8 r0\n .endif\n"
#define PRODUCT_LOAD(x0, x1) \
  ".if .Lbytes - .Lat >= 16\n" PRODUCT_LOAD_AS("vldrb.8 ", x0, x1) \
  ".else\n .if .Lpixels == 2\n vpstt\n .else\n vpst\n .endif\n" PRODUCT_LOAD_AS("vldrbt.8 ", x0, x1) ".endif\n"
#define PRODUCT_LOAD_AS(op, x0, x1) \
  ".if .Llong\n" op x0 ", [r1], #16\n" IF_PAIR(op x1 ", [r3], #16") \
  ".else\n" op x0 ", [r1, #.Lat]\n" IF_PAIR(op x1 ", [r3, #.Lat]") ".endif\n"
#define PRODUCT_STEP PRODUCT_LOAD("q0", "q1") PRODUCT_VECTOR("vmladava", "q0", "q1")

#define PRODUCT_RESULT(a, b, c, d, place) \
  "vmov q2[2], q2[0], " a ", " c "\n vmov q2[3], q2[1], " b ", " d "\n" \
  "vadd.i32 q2, q2, q7\n vqrdmlash.s32 q2, q3, r11\n" \
  ".if .Lending == " TEXT(RECTIFIED) "\n vqshlu.s32 q2, q2, #17\n vshr.u32 q2, q2, #17\n" \
  ".elseif .Lending == " TEXT(SATURATED) "\n vqmovnb.s32 q2, q2\n .endif\n" BY_SIZE("vqmovnb.s16 q2, q2", "") \
  ".if .Lchannels & 3\n vpst\n" BY_SIZE("vstrbt.32 q2, " place, "vstrht.32 q2, " place) \
  ".else\n" BY_SIZE("vstrb.32 q2, " place, "vstrh.32 q2, " place) ".endif\n"

/* A pixel of one or two vectors stays in registers. A long one is read in a loop, and any other with none. */
#define PRODUCT_TILE \
  IF_PAIR(".if .Lstep < 4096\n addw r3, r1, #.Lstep\n .else\n mov r3, r1\n" ADD("r3", ".Lstep") ".endif") \
  "ldr r7, [sp]\n movw r9, #.Lchannels\n" \
  ".if .Lvectors <= 2\n" PRODUCT_MASK SET(at, 0) PRODUCT_LOAD("q0", "q1") \
  ".if .Lvectors == 2\n" SET(at, 16) PRODUCT_LOAD("q4", "q5") ".endif\n .endif\n" \
  "2: vldrw.32 q7, [r7], #16\n" SET(at, 0) ".if .Lvectors > 2\n" PRODUCT_MASK PRODUCT_LOAD("q0", "q1") \
  ".endif\n" PRODUCT_VECTOR("vmladav", "q0", "q1") \
  ".if .Llong\n movw r11, #((.Lvectors - 2) / 4)\n 3:\n .rept 4\n" PRODUCT_STEP ".endr\n" \
  "subs r11, #1\n bne 3b\n ldr r11, [sp, #8]\n" SET(at, 16 + (.Lvectors - 2) / 4 * 64) ".endif\n" \
  ".if .Lvectors == 2\n" PRODUCT_VECTOR("vmladava", "q4", "q5") ".endif\n" \
  ".rept .Lvectors - .Lat / 16\n" PRODUCT_STEP ".endr\n" \
  ".if .Llong\n" ADD("r1", "-.Lat") IF_PAIR(ADD("r3", "-.Lat")) ".endif\n" \
  "vldrw.32 q3, [r7], #16\n .if .Lchannels & 3\n vctp.32 r9\n .endif\n" \
  PRODUCT_RESULT("r0", "r2", "r4", "r6", "[r5], #(4 * .Lsize)") SET(next, (.Lchannels - 4) * .Lsize) \
  IF_PAIR(".if .Lnext < 128\n" PRODUCT_RESULT("r8", "r10", "r12", "lr", "[r5, #.Lnext]") \
          ".else\n mov r0, r5\n" ADD("r0", ".Lnext") PRODUCT_RESULT("r8", "r10", "r12", "lr", "[r0]") \
          ".endif") \
  "subs r9, #4\n bgt 2b\n"

#define PRODUCT(name, size_, depth_, channels_, step_, bits_, tiles_, rest_, ending_) \
  ASSEMBLY void name(void *y UNUSED, const void *x UNUSED, const uint32_t *weights UNUSED, int32_t pixels UNUSED, \
                     void *scratch UNUSED) { \
    __asm__(SET(size, size_) SET(bytes, depth_ * size_) SET(channels, channels_) SET(step, step_ * size_) \
            SET(bits, bits_) SET(tiles, tiles_) SET(rest, rest_) SET(ending, ending_) \
            SET(vectors, (.Lbytes + 15) / 16) SET(long, (.Lbytes - 1) / 128) \
            "push {r4-r11, lr}\n vpush {d8-d15}\n mov r5, r0\n ldr r11, [r2], #4\n push {r2, r3, r11}\n" \
            ".if .Lbits < 8\n mov r0, #(0xFF00 >> .Lbits)\n vdup.8 q6, r0\n .endif\n" \
            ".if .Ltiles\n subs r3, #2\n blt 4f\n 1: str r3, [sp, #4]\n" SET(pixels, 2) PRODUCT_TILE \
            ADD("r1", "2 * .Lstep") ADD("r5", "(2 * .Lchannels - ((.Lchannels + 3) & ~3)) * .Lsize") \
            "ldr r3, [sp, #4]\n subs r3, #2\n bge 1b\n 4: adds r3, #2\n beq 5f\n .endif\n" \
            ".if .Lrest\n" SET(pixels, 1) PRODUCT_TILE \
            ".endif\n 5: add sp, #12\n vpop {d8-d15}\n pop {r4-r11, pc}\n"); \
  }
