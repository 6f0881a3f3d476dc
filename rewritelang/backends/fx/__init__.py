"""The PyTorch FX backend."""
