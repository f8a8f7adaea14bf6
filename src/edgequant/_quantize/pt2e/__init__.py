"""The Plan behind torchao's PT2E interfaces, under the names that ExecuTorch's users know."""

from torchao.quantization.pt2e.quantizer import QuantizationConfig

from .configs import get_symmetric_a16w8_quantization_config, get_symmetric_quantization_config
from .quantizer import CadenceQuantizer, NeutronQuantizer, TOSAQuantizer, XNNPACKQuantizer
from .workflow import convert, prepare, trace

__all__ = [
    "CadenceQuantizer",
    "NeutronQuantizer",
    "QuantizationConfig",
    "TOSAQuantizer",
    "XNNPACKQuantizer",
    "convert",
    "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config",
    "prepare",
    "trace",
]
