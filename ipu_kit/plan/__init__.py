"""Memory and cost estimates from the graph alone, the automatic split, and their reports."""

from ipu_kit.plan.result import Change, Copy, IpuMemory, Plan, ScopeMemory, Stage

__all__ = ["Change", "Copy", "IpuMemory", "Plan", "ScopeMemory", "Stage"]
