"""Rules that say how an operator's tensors may be cut over a mesh, in Paddle's notation."""

from ipu_kit.parallel.spmd.infer import infer_backward, infer_forward
from ipu_kit.parallel.spmd.tensor_spec import WHOLE, ShardingError, TensorSpec

__all__ = ["WHOLE", "ShardingError", "TensorSpec", "infer_backward", "infer_forward"]
