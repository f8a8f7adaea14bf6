/* Written by edgequant. Saving the build again replaces this file. */
#include "model.h"

MODEL_ATTRIBUTES const uint8_t model_test_input_0[MODEL_INPUT_0_BYTES] = {
253,102,245,
};

MODEL_ATTRIBUTES const uint8_t model_test_output_0[MODEL_OUTPUT_0_BYTES] = {
 42,206,
};
