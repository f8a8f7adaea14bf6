"""Choosing each layer's precision to meet a budget."""
