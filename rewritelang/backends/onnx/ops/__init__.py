"""Between ONNX operators and neutral ones."""
