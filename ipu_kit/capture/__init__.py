"""Turns a torch module or an ONNX file into a scoped graph."""
