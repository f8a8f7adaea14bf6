/* Eight channels at a time, along the pixels, with the sums of the even ones in q0 and of the odd ones in q1.
   Helium cannot add a product of two vectors to a third. So 8-bit products are made in 16 bits, lifted so that none is
   negative, and summed two to a word: q0 sums the words and q1 their upper halves, which are taken from q0 at the end.
   r2: the weights   r4: the pixel   r5: its result   r6: the zero point   r7-r9: constants   r12: channels left
   q2: inputs   q3: weights   q4-q7: the weights of the first taps, or in q7 a 16-bit product */
#define DEPTHWISE_LOAD(place) BY_SIZE("vldrb.s16 q2, " place, "vldrb.8 q2, " place)
#define DEPTHWISE_TAP(weights) \
  ".if .Lrun < 128\n" DEPTHWISE_LOAD("[r4], #.Lrun") SET(x_at, .Lx_at + .Lrun) ".else\n" \
  REACH("r4", ".Lx_at", ".Ltap * .Lrun", "127", "127") DEPTHWISE_LOAD("[r4, #(.Ltap * .Lrun - .Lx_at)]") ".endif\n" \
  BY_SIZE("vmlas.s16 q2, " weights ", r7\n vadd.i32 q0, q0, q2\n vqdmlah.s32 q1, q2, r8", \
          "vmullb.s16 q7, q2, " weights "\n vadd.i32 q0, q0, q7\n vmullt.s16 q7, q2, " weights "\n" \
          "vadd.i32 q1, q1, q7") \
  SET(tap, .Ltap + 1)

#define DEPTHWISE_RESULT \
  "vldrw.32 q2, [r2, #(32 + 8 * .Ltaps - .Lw_at)]\n" BY_SIZE("vmla.s32 q0, q1, r9", "") \
  "vldrw.32 q3, [r2, #(48 + 8 * .Ltaps - .Lw_at)]\n vqrdmlash.s32 q0, q2, r6\n vqrdmlash.s32 q1, q3, r6\n" \
  "vqmovnb.s32 q0, q0\n vqmovnt.s32 q0, q1\n" BY_SIZE("vqmovnb.s16 q0, q0", "") \
  ".if .Lending == " TEXT(RECTIFIED) "\n vmov.i32 q2, #0\n vmax.s16 q0, q0, q2\n .endif\n" \
  SET(next, .Lrun) ".if .Lnext > 127\n" SET(next, 0) ".endif\n" \
  ".if .Lchannels & 7\n vpst\n" BY_SIZE("vstrbt.16 q0, [r5], #.Lnext", "vstrht.16 q0, [r5], #.Lnext") \
  ".else\n" BY_SIZE("vstrb.16 q0, [r5], #.Lnext", "vstrh.16 q0, [r5], #.Lnext") ".endif\n" ADD("r5", ".Lrun - .Lnext")

#define DEPTHWISE(name, size_, taps_, channels_, step_, ending_) \
  ASSEMBLY void name(void *y UNUSED, const void *x UNUSED, const uint32_t *weights UNUSED, int32_t pixels UNUSED) { \
    __asm__(SET(size, size_) SET(taps, taps_) SET(channels, channels_) SET(run, channels_ * size_) \
            SET(step, step_ * size_) SET(ending, ending_) SET(tap, 0) SET(x_at, 0) SET(w_at, 0) \
            SET(held, 5 - size_) ".if .Lheld > .Ltaps\n" SET(held, taps_) ".endif\n" \
            "push {r4-r9, lr}\n vpush {d8-d15}\n ldr r6, [r2], #4\n movw r12, #.Lchannels\n" \
            BY_SIZE("movw r7, #16256\n mov r8, #0x8000\n movw r9, #0\n movt r9, #0xFFFF", "") \
            "1:\n .if .Lchannels & 7\n vctp.16 r12\n .endif\n" \
            ".irp n, 4, 5, 6, 7\n .if \\n - 4 < .Lheld\n vldrb.s16 q\\n, [r2, #(8 * \\n)]\n .endif\n .endr\n" \
            "mov r4, r1\n mov r5, r0\n dls lr, r3\n" \
            "2: vldrw.32 q0, [r2]\n vldrw.32 q1, [r2, #16]\n" \
            ".irp held, q4, q5, q6, q7\n .if .Ltap < .Lheld\n" DEPTHWISE_TAP("\\held") ".endif\n .endr\n" \
            ".rept .Ltaps - .Lheld\n" REACH("r2", ".Lw_at", "32 + 8 * .Ltap", "120", "120") \
            "vldrb.s16 q3, [r2, #(32 + 8 * .Ltap - .Lw_at)]\n" DEPTHWISE_TAP("q3") ".endr\n" \
            DEPTHWISE_RESULT ADD("r4", ".Lstep - .Lx_at") ADD("r2", "-.Lw_at") "le lr, 2b\n" \
            "adds r0, #(8 * .Lsize)\n adds r1, #(8 * .Lsize)\n" ADD("r2", "64 + 8 * .Ltaps") \
            "subs r12, #8\n bgt 1b\n vpop {d8-d15}\n pop {r4-r9, pc}\n"); \
  }
