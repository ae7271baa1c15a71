"""The `Builder`, which writes ONNX models."""
