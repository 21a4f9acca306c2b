"""Feed a model, run it in ONNX Runtime, and measure its errors."""
