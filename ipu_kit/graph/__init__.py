"""The scoped ONNX graph, and the passes that turn it into one that PopART accepts."""
