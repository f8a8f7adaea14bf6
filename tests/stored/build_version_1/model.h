/* Written by edgequant. Saving the build again replaces this file. */
#ifndef EDGEQUANT_MODEL_H
#define EDGEQUANT_MODEL_H

#include <stdint.h>

/* Define it in your build to choose a section. TFLite Micro needs the model on a 16-byte boundary. */
#ifndef MODEL_ATTRIBUTES
#if defined(__GNUC__)
#define MODEL_ATTRIBUTES __attribute__((aligned(16)))
#elif defined(__cplusplus)
#define MODEL_ATTRIBUTES alignas(16)
#else
#define MODEL_ATTRIBUTES _Alignas(16)
#endif
#endif

#define MODEL_DATA_BYTES 896

/* The arena was not measured for this target: ask your interpreter's arena_used_bytes(). */

/* real = (integer - ZERO_POINT) * SCALE.
   A tensor is the PyTorch model's, of MODEL_SHAPE, with its axes put in the order PERMUTATION, reshaped to SHAPE. */
#define MODEL_INPUT_COUNT 1

#define MODEL_INPUT_0_NAME "x"
#define MODEL_INPUT_0_TYPE int8_t
#define MODEL_INPUT_0_BYTES 3
#define MODEL_INPUT_0_RANK 2
#define MODEL_INPUT_0_SHAPE {1, 3}
#define MODEL_INPUT_0_MODEL_SHAPE {1, 3}
#define MODEL_INPUT_0_PERMUTATION {0, 1}
#define MODEL_INPUT_0_SCALE 7.81043572e-03f
#define MODEL_INPUT_0_ZERO_POINT (0)

#define MODEL_OUTPUT_COUNT 1

#define MODEL_OUTPUT_0_NAME "output"
#define MODEL_OUTPUT_0_TYPE int8_t
#define MODEL_OUTPUT_0_BYTES 2
#define MODEL_OUTPUT_0_RANK 2
#define MODEL_OUTPUT_0_SHAPE {1, 2}
#define MODEL_OUTPUT_0_MODEL_SHAPE {1, 2}
#define MODEL_OUTPUT_0_PERMUTATION {0, 1}
#define MODEL_OUTPUT_0_SCALE 1.64207872e-02f
#define MODEL_OUTPUT_0_ZERO_POINT (0)

#ifdef __cplusplus
extern "C" {
#endif

extern const uint8_t model_data[MODEL_DATA_BYTES];

/* In model_test.c: one call's tensors, as little-endian bytes. The outputs came from the runtime named here.
   Other runtimes round differently, and can differ by a few steps. */
#define MODEL_TEST_RUNTIME "LiteRT\047s own kernels"
extern const uint8_t model_test_input_0[MODEL_INPUT_0_BYTES];
extern const uint8_t model_test_output_0[MODEL_OUTPUT_0_BYTES];

#ifdef __cplusplus
}
#endif

#define MODEL_OPERATOR_COUNT 1

#ifdef __cplusplus
/* Takes a tflite::MicroMutableOpResolver<MODEL_OPERATOR_COUNT>, and returns whether all went well. */
template <typename Resolver>
bool model_add_operators(Resolver& resolver) {
  (void)resolver;
  int errors = 0; /* kTfLiteOk is 0. */
  errors += resolver.AddFullyConnected() != 0;
  return errors == 0;
}
#endif

#endif
