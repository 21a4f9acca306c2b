"""What ONNX Runtime knows about operators: schemas, kernels, types and equivalents."""
