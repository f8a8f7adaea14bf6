"""An ExecuTorch program for its XNNPACK delegate."""
