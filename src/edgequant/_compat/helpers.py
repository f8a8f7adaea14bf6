"""ExecuTorch's short cuts: for a config, for the whole of calibration, and for one integer input or output."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

from edgequant._backends.executorch.io_passes import QuantizeInputs, QuantizeOutputs
from edgequant._numerics.qparams import SMALLEST_SCALE
from edgequant._quantize.pt2e import workflow
from edgequant._quantize.pt2e.configs import QuantizationConfig, get_symmetric_quantization_config
from edgequant._quantize.qdq.quant_args import QuantArgs

from .keywords import also_called

prepare = also_called("traced_program", "program")(workflow.prepare)


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, is_qat: bool = True, is_dynamic: bool = False
) -> QuantizationConfig:
    """4-bit weights. As Arm's is, it is for QAT unless told otherwise."""
    return get_symmetric_quantization_config(is_per_channel, is_qat, is_dynamic, weight_qmin=-7, weight_qmax=7)


def get_uint8_io_quantization_config(
    is_qat: bool = False, is_dynamic: bool = False, eps: float = SMALLEST_SCALE
) -> QuantizationConfig:
    """For `set_io`: uint8 inputs and outputs around an int8 model."""
    signed: Any = get_symmetric_quantization_config(is_qat=is_qat, is_dynamic=is_dynamic, eps=eps).input_activation
    spec = replace(signed, dtype=torch.uint8, quant_min=0, quant_max=255)
    return QuantizationConfig(spec, None if is_dynamic else spec, None, None, is_qat)


def calibrate_and_quantize(
    model: ExportedProgram | fx.GraphModule,
    calibration_inputs: Iterable[tuple[torch.Tensor, ...]],
    quantizer: Quantizer,
    is_qat: bool = False,
    train_fn: Callable[[fx.GraphModule], None] | None = None,
) -> fx.GraphModule:
    """`prepare`, then `train_fn` or else a call on each of the inputs, then `convert`."""
    prepared = prepare(model, quantizer, is_qat or train_fn is not None)
    if train_fn:
        train_fn(prepared)
    else:
        with torch.no_grad():
            for inputs in calibration_inputs:
                prepared.eval()(*inputs)
    return workflow.convert(prepared)


def quantize_input(
    exported_program: ExportedProgram, input_index: int, qparams: Mapping[str, Any] | None = None
) -> QuantArgs:
    """QuantizeInputs on one input of a program, in place. Returns the parameters that the caller must use."""
    edit = QuantizeInputs(None, {input_index: qparams}, exported_program=exported_program)
    edit(exported_program.graph_module)
    return edit.quant_args[input_index]


def quantize_output(exported_program: ExportedProgram, output_index: int) -> QuantArgs:
    """QuantizeOutputs on one output of a program, in place. Returns its parameters."""
    edit = QuantizeOutputs(None, [output_index], exported_program=exported_program)
    edit(exported_program.graph_module)
    return edit.dequant_args[output_index]
