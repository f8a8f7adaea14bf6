from . import qdq as qdq
from ._api.compile import compile as compile, lower as lower
from ._api.evaluate import evaluate as evaluate
from ._api.load import load as load
from ._backends.executorch.io_passes import (
    QuantizeInputs as QuantizeInputs,
    QuantizeOutputs as QuantizeOutputs,
    get_config_method_name as get_config_method_name,
)
from ._build.build import Build as Build
from ._build.pixels import Pixels as Pixels
from ._build.stream import Stream as Stream
from ._compat.helpers import (
    calibrate_and_quantize as calibrate_and_quantize,
    get_symmetric_a8w4_quantization_config as get_symmetric_a8w4_quantization_config,
    get_uint8_io_quantization_config as get_uint8_io_quantization_config,
    prepare as prepare,
    quantize_input as quantize_input,
    quantize_output as quantize_output,
)
from ._compat.io_parameters import (
    extract_all_output_dequant_params as extract_all_output_dequant_params,
    extract_input_quant_params_from_graph as extract_input_quant_params_from_graph,
    extract_input_shapes_from_graph as extract_input_shapes_from_graph,
    extract_output_dequant_params as extract_output_dequant_params,
    extract_output_dequant_params_through_permute as extract_output_dequant_params_through_permute,
    extract_quant_params_through_permute as extract_quant_params_through_permute,
)
from ._compat.io_wrappers import (
    QuantizedInputWrapper as QuantizedInputWrapper,
    QuantizedOutputWrapper as QuantizedOutputWrapper,
)
from ._compat.quantizers import (
    CadenceDefaultQuantizer as CadenceDefaultQuantizer,
    CadenceQuantizer as CadenceQuantizer,
    EthosUQuantizer as EthosUQuantizer,
    NeutronQuantizer as NeutronQuantizer,
    TOSAQuantizer as TOSAQuantizer,
    XNNPACKQuantizer as XNNPACKQuantizer,
)
from ._errors import Error as Error
from ._pipeline.budget import Budget as Budget
from ._pipeline.training import Training as Training
from ._quantize.pt2e.configs import (
    QuantizationConfig as QuantizationConfig,
    get_symmetric_a16w8_quantization_config as get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config as get_symmetric_quantization_config,
)
from ._quantize.pt2e.workflow import convert as convert, trace as trace
from ._report.evaluation import Evaluation as Evaluation
from ._targets.tosa_spec import TosaSpecification as TosaSpecification
from .qdq import (
    IS_IMPLICIT_Q_DQ_TAG as IS_IMPLICIT_Q_DQ_TAG,
    extract_qdq_affine_op_args_for_decomposed_ops as extract_qdq_affine_op_args_for_decomposed_ops,
    is_affine_qdq as is_affine_qdq,
    is_dequant as is_dequant,
    is_dynamic_qdq as is_dynamic_qdq,
    is_per_channel as is_per_channel,
    is_per_channel_group as is_per_channel_group,
    is_per_tensor as is_per_tensor,
    is_per_token as is_per_token,
    is_qparam as is_qparam,
    is_quant as is_quant,
    is_tagged_as_implicit_q_dq as is_tagged_as_implicit_q_dq,
    is_tensor_subnormal as is_tensor_subnormal,
    tag_as_implicit_q_dq as tag_as_implicit_q_dq,
    validate_quant_scales as validate_quant_scales,
    validate_quant_zeropoints as validate_quant_zeropoints,
)

__version__: str
