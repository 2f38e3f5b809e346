"""The private module in which libraries such as PopTorch Geometric look for the executor and its overrides."""

from ipu_kit.poptorch._tracing import _OverwriteContextManager
from ipu_kit.poptorch.executor import PoplarExecutor

__all__ = ["PoplarExecutor", "_OverwriteContextManager"]
