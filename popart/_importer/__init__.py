"""From an ONNX model to PyTorch calls, which the compiler captures."""
