"""Read and write ONNX and ORT files."""
