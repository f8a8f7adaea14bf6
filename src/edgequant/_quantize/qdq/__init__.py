"""Reading quantize and dequantize nodes. Importing this registers their operators with torch."""

from .parser import QDQ, arguments_of, operator_of, parse, value_of
from .validation import InvalidValue, validate_quant_scales, validate_quant_zeropoints
