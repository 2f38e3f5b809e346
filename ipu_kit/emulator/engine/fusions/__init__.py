"""Rewrites that make a graph faster on a CPU, and change no result beyond float32 rounding."""

from __future__ import annotations

from typing import Collection

from ipu_kit.emulator.engine.model import Graph


def fuse(graph: Graph, keep: Collection[str]) -> Graph:
    return graph
