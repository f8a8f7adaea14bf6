/* Runs the model once on an emulated Cortex-M, on the arena in arena.bin, and writes the arena and figures.bin.
   The build defines RUN, ARENA_BYTES, LAYERS, and COUNTER, the address of a counter that runs with the instructions. */
#include <stdint.h>

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, SUCCESS = 0x20026, READING = 1, WRITING = 5 };
enum { GUARD = 256, STACK = 1 << 16, LOOPS = 1000000, PAINT = 0xA5 };
#define TICKS (*(volatile uint32_t *)COUNTER)

void RUN(void *arena);

static volatile uint8_t memory[GUARD + ARENA_BYTES + GUARD] __attribute__((aligned(16)));
static volatile uint8_t stack[STACK] __attribute__((aligned(16)));
static struct {
  uint32_t ticks_of_loops, ticks, stack_bytes, spilled, ticks_by_layer[LAYERS + 1];
} figures;
static uint32_t traced_until;

void harness_trace(int32_t layer) {
  figures.ticks_by_layer[layer] += TICKS - traced_until;
  traced_until = TICKS;
}

static int semihost(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

#define TRANSFER(operation, mode, name, data, bytes) \
  semihost(operation, (const uintptr_t[]){(uintptr_t)semihost(OPEN, (const uintptr_t[]){(uintptr_t)name, mode, \
                                                                                         sizeof name - 1}), \
                                          (uintptr_t)(data), bytes})

static __attribute__((noinline)) void measure(void) {
  volatile uint8_t *arena = memory + GUARD, *top, *deepest = stack;
  for (int i = 0; i < GUARD; i++) memory[i] = arena[ARENA_BYTES + i] = PAINT;
  TRANSFER(READ, READING, "arena.bin", arena, ARENA_BYTES);

  uint32_t loops = LOOPS, start = TICKS;
  __asm__ volatile("1: subs %0, #1\n bne 1b" : "+l"(loops) : : "cc");
  figures.ticks_of_loops = TICKS - start;

  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (volatile uint8_t *byte = stack; byte < top; byte++) *byte = PAINT;
  traced_until = start = TICKS;
  RUN((void *)arena);
  figures.ticks = TICKS - start;

  while (deepest < top && *deepest == PAINT) deepest++;
  figures.stack_bytes = (uint32_t)(top - deepest);
  figures.spilled = deepest == stack;
  for (int i = 0; i < GUARD; i++) figures.spilled |= memory[i] != PAINT || arena[ARENA_BYTES + i] != PAINT;
  TRANSFER(WRITE, WRITING, "arena.bin", arena, ARENA_BYTES);
  TRANSFER(WRITE, WRITING, "figures.bin", &figures, sizeof figures);
}

static void fault(void) { semihost(EXIT, 0); }

void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* Switches the floating-point and vector unit on. */
  __asm__ volatile("dsb\n isb");
  measure();
  semihost(EXIT, (void *)SUCCESS);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    (const void *)(stack + STACK), reset, fault, fault, fault, fault, fault, fault};
