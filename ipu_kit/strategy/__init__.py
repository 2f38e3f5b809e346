"""Options, scope settings and named blocks. Nothing here imports torch, onnx or numpy."""

from ipu_kit.strategy.ipu_strategy import IpuStrategy
from ipu_kit.strategy.name_scope import NameScopeHelper, ipu_shard_guard, set_ipu_shard

__all__ = ["IpuStrategy", "NameScopeHelper", "ipu_shard_guard", "set_ipu_shard"]
