"""What each release of ONNX Runtime knows about operators: their schemas, kernels and types."""
