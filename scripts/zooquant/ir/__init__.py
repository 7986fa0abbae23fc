"""The graph (ONNX at one opset), its quantization table, operator traits and the float runner."""
