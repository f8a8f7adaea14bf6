/* Bare-metal firmware: it checks the model against its test vector, then makes three waves and names each. */
#include <string.h>

#include "waves.h"

static uint8_t arena[WAVES_ARENA_BYTES] __attribute__((aligned(16)));
static uint64_t stack[128];

/* The debugger, here QEMU, prints and exits for us. */
enum { PRINT = 4, EXIT = 0x18, SUCCESS = 0x20026 };

static void ask_host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void fail(void) { ask_host(EXIT, 0); }

static int8_t quantized(float value) {
  float steps = value / WAVES_INPUT_0_SCALE + WAVES_INPUT_0_ZERO_POINT;
  return steps < -128 ? -128 : steps > 127 ? 127 : (int8_t)((int)(steps + 128.5f) - 128);
}

static __attribute__((noinline)) void run(void) {
  static const char *const names[] = {"square", "sawtooth", "triangle"};
  int8_t *samples = (int8_t *)(arena + WAVES_INPUT_0_OFFSET), *scores = (int8_t *)(arena + WAVES_OUTPUT_0_OFFSET);

  memcpy(samples, waves_test_input_0, WAVES_INPUT_0_BYTES);
  waves_run(arena);
  if (memcmp(scores, waves_test_output_0, WAVES_OUTPUT_0_BYTES)) fail();
  ask_host(PRINT, "The test vector matches, bit for bit.\n");

  for (int shape = 0; shape < 3; shape++) {
    for (int i = 0; i < WAVES_INPUT_0_BYTES; i++) {
      float ramp = i % 16 / 8.0f - 1, waves[] = {ramp < 0 ? 1 : -1, ramp, 2 * (ramp < 0 ? -ramp : ramp) - 1};
      samples[i] = quantized(waves[shape]);
    }
    waves_run(arena);
    int best = 0;
    for (int i = 1; i < 3; i++) best = scores[i] > scores[best] ? i : best;
    const char *const words[] = {"Made a ", names[shape], " wave, and the model says ", names[best], ".\n"};
    for (int i = 0; i < 5; i++) ask_host(PRINT, words[i]);
  }
}

void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* Switches the floating-point unit on, and Helium with it. */
  __asm__ volatile("dsb\n isb");
  run();
  ask_host(EXIT, (void *)SUCCESS);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack + 128, reset, fail, fail};
