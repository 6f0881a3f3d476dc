"""The dtypes and shapes of ONNX values."""
