"""Float networks, and the exporters' ways of writing them as quantized ONNX."""
