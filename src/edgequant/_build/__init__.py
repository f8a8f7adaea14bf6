"""A build: its files, its manifest, saving, loading and calling. It needs no torch."""
