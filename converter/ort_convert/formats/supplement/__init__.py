"""The supplement: the source file's bytes, minus those that the bare file holds already.

It works by subtraction on bytes, so no lowering pass needs an undo, and restoring needs neither
onnx nor the catalogue. docs/supplement.md gives the layout.
"""
