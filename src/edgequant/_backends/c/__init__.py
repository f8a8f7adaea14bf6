"""Plain C for microcontrollers: one file with its own kernels, and no interpreter. docs/c.md describes it."""
