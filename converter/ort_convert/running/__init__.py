"""Run a model in ONNX Runtime. Nothing else imports onnxruntime."""
