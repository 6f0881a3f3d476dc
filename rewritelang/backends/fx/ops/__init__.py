"""Between PyTorch calls and neutral operators."""
