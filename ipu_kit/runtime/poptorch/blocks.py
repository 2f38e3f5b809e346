"""Where a forward pass starts PopTorch's blocks, read off the placement of the captured graph."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ipu_kit.graph.ir import Graph, Node, Scope
from ipu_kit.graph.stages import number_stages


@dataclass(frozen=True, order=True)
class Block:
    stage: int
    ipu: int

    @property
    def name(self) -> str:
        return f"stage{self.stage}_ipu{self.ipu}"


class BlockPlan:
    """An operator's place changes only where a scope begins or ends, so hooks on scopes can reproduce it."""

    def __init__(self, placed: Graph) -> None:
        nodes = list(number_stages(placed, pipelined=False).data_nodes())
        self.blocks = sorted({_block_of(node) for node in nodes}) or [Block(0, 0)]
        self.first = _block_of(nodes[0]) if nodes else self.blocks[0]
        self.on_entry: dict[Scope, Block] = {}
        self.on_exit: dict[Scope, Block] = {}
        seen: set[Scope] = set()
        for previous, node in zip([*nodes[:1], *nodes], nodes):
            chain, block = node.scope.chain(), _block_of(node)
            entered = [link for link in chain if link not in seen]
            seen.update(entered)
            if block == _block_of(previous):
                continue
            if entered:
                self.on_entry.update(dict.fromkeys(entered, block))
            else:  # back from a detour, such as an expert
                self.on_exit.update({link: block for link in previous.scope.chain() if link not in chain})

    def stages(self, poptorch: ModuleType) -> list[Any]:
        """Listed by name, since PopTorch would otherwise take two blocks on one IPU for one stage."""
        return [poptorch.Stage(block.name).ipu(block.ipu) for block in self.blocks]


def _block_of(node: Node) -> Block:
    return Block(node.placement.stage or 0, node.placement.ipu)
