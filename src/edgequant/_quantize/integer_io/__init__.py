"""Integers at a quantized model's inputs and outputs: finding their parameters, and using them."""
