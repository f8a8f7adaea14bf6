ASSEMBLY void copy(void *to UNUSED, const void *from UNUSED, int32_t bytes UNUSED) {
  __asm__("mov r12, lr\n wlstp.8 lr, r2, 2f\n"
          "1: vldrb.8 q0, [r1], #16\n vstrb.8 q0, [r0], #16\n letp lr, 1b\n"
          "2: bx r12\n");
}

ASSEMBLY void fill(int8_t *to UNUSED, int8_t value UNUSED, int32_t bytes UNUSED) {
  __asm__("mov r12, lr\n vdup.8 q0, r1\n wlstp.8 lr, r2, 2f\n"
          "1: vstrb.8 q0, [r0], #16\n letp lr, 1b\n"
          "2: bx r12\n");
}

typedef int8_t __attribute__((vector_size(16), aligned(1), may_alias)) Block;
#define MOVES_AS_BLOCKS(bytes) 1
