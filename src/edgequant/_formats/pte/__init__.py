"""ExecuTorch's program format."""
