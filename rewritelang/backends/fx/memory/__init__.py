"""What PyTorch values have besides their elements: storage, strides, devices and gradients."""
