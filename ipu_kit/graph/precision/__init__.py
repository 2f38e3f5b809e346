"""Mixed precision: which tensors are fp16, and what must stay in fp32 for the results to be right."""

from ipu_kit.graph.precision.convert import OWN_PRECISION, has_half, read_own_precision, set_precision
from ipu_kit.graph.precision.objective import with_fp32_objective
from ipu_kit.graph.precision.overflow import HalfRange
from ipu_kit.graph.precision.values import LARGEST_HALF

__all__ = [
    "LARGEST_HALF",
    "OWN_PRECISION",
    "HalfRange",
    "has_half",
    "read_own_precision",
    "set_precision",
    "with_fp32_objective",
]
