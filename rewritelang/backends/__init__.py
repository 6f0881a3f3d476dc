"""Choosing the backend for a model. Neither onnx nor torch is imported before it is needed."""
