"""Reading quantize and dequantize nodes. Importing this registers their operators with torch."""

from edgequant._quantize.qdq.parser import QDQ, operator_of, parse

__all__ = ["QDQ", "operator_of", "parse"]
