"""PopART's Builder, which writes an ONNX model one operator at a time."""

from ipu_kit.emulator.builder.builder import Builder

__all__ = ["Builder"]
