"""The dtypes and shapes of PyTorch values."""
