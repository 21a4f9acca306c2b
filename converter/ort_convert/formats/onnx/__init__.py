"""ONNX files at the level of protobuf's wire format, so that weights never enter protobuf."""
