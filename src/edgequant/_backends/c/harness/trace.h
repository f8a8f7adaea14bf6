/* Put before a model's source, to count each layer's instructions in board.c. */
#include <stdint.h>

__attribute__((weak)) void harness_trace(int32_t layer); /* The model is also linked alone, for its size. */
#define HARNESS_TRACE(layer, result, bytes) harness_trace(layer)
