"""Reading quantize and dequantize nodes. Importing this registers their operators with torch."""

from .parser import QDQ, operator_of, parse, value_of
from .validation import InvalidValue, validate_quant_scales, validate_quant_zeropoints

__all__ = [
    "QDQ",
    "InvalidValue",
    "operator_of",
    "parse",
    "validate_quant_scales",
    "validate_quant_zeropoints",
    "value_of",
]
