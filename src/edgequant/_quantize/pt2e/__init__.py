"""The Plan behind torchao's PT2E interfaces."""
