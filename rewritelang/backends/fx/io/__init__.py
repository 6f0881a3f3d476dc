"""Opening, writing and running PyTorch models."""
