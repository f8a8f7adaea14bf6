"""ExecuTorch's names and signatures, over the layers below. Nothing else in the package depends on them."""
