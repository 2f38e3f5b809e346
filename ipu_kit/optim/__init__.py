"""Optimizer descriptions, and their state in torch's, PopART's, PopTorch's and Paddle's terms.

Importing this loads neither torch nor onnx.
"""

from ipu_kit.optim.optimizer import Optimizer

__all__ = ["Optimizer"]
