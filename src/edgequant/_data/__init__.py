"""Samples from tensors, loaders and files. Only `files` works without torch."""
