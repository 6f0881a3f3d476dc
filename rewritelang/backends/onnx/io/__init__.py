"""Opening, converting, writing and running ONNX models."""
