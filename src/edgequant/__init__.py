"""A PyTorch model in, a verified integer model file out.

The names in `__all__` are the whole public interface. They load on first use, so that importing the package is instant.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Error": "_errors",
    "TosaSpecification": "_targets.tosa_spec",
    "compile": "_api.compile",
    "lower": "_api.lower",
    "Build": "_build.build",
    "load": "_build.build",
    "Budget": "_pipeline.budget",
    **dict.fromkeys(
        ("NeutronQuantizer", "TOSAQuantizer", "XNNPACKQuantizer", "CadenceQuantizer"), "_compat.quantizers"
    ),
    **dict.fromkeys(
        ("QuantizationConfig", "get_symmetric_quantization_config", "get_symmetric_a16w8_quantization_config"),
        "_quantize.pt2e.configs",
    ),
    **dict.fromkeys(("trace", "prepare", "convert"), "_quantize.pt2e.workflow"),
    "extract_qdq_affine_op_args_for_decomposed_ops": "qdq",
    "is_affine_qdq": "qdq",
    "is_dequant": "qdq",
    "is_dynamic_qdq": "qdq",
    "is_per_channel": "qdq",
    "is_per_channel_group": "qdq",
    "is_per_tensor": "qdq",
    "is_per_token": "qdq",
    "is_qparam": "qdq",
    "is_quant": "qdq",
    "is_tagged_as_implicit_q_dq": "qdq",
    "tag_as_implicit_q_dq": "qdq",
    "validate_quant_scales": "qdq",
    "validate_quant_zeropoints": "qdq",
    "extract_input_shapes_from_graph": "_compat.io_parameters",
    "extract_input_quant_params_from_graph": "_compat.io_parameters",
    "extract_quant_params_through_permute": "_compat.io_parameters",
    "extract_output_dequant_params": "_compat.io_parameters",
    "extract_output_dequant_params_through_permute": "_compat.io_parameters",
    "QuantizedInputWrapper": "_compat.io_wrappers",
    "QuantizedOutputWrapper": "_compat.io_wrappers",
    "QuantizeInputs": "_backends.executorch.io_passes",
    "QuantizeOutputs": "_backends.executorch.io_passes",
    "get_config_method_name": "_backends.executorch.io_passes",
}
_MODULES = ("qdq",)

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
