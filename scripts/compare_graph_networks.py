#!/usr/bin/env python3
"""Train PyTorch Geometric's GCN, GIN and GAT through `build` and in eager PyTorch, and compare their weights.

The batches are padded to fixed numbers of nodes, edges and graphs, and each update joins 2 accumulated micro-batches
on 2 replicas. Needs torch_geometric. Exits with 1 if a weight differs by more than 1e-5.
"""

from __future__ import annotations

import copy
import sys

import torch
from torch import Tensor, nn
from torch_geometric import nn as geometric

import ipu_kit as ik

NODES, EDGES, GRAPHS, WIDTH, CLASSES = 24, 80, 4, 8, 3
MICRO_BATCHES, UPDATES, TOLERANCE = 4, 5, 1e-5
# A layer's own self-loops would make the number of edges depend on the data, so the batches bring them.
LAYERS = {
    "GCN": lambda: geometric.GCNConv(WIDTH, WIDTH, add_self_loops=False),
    "GIN": lambda: geometric.GINConv(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), train_eps=True),
    "GAT": lambda: geometric.GATConv(WIDTH, WIDTH // 2, heads=2, add_self_loops=False),
}


class Network(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.layers = nn.ModuleList([LAYERS[name](), LAYERS[name]()])
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, y: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edge_index).relu()
        return nn.functional.cross_entropy(self.head(geometric.global_mean_pool(x, batch, size=GRAPHS)), y)


def padded_batch() -> tuple[Tensor, ...]:
    """Random graphs, and a last one that takes the spare nodes and edges and has an ignored label."""
    sizes = torch.randint(3, 7, (GRAPHS - 1,))
    starts = sizes.cumsum(0) - sizes
    edges = [start + torch.randint(size, (2, 2 * size)) for start, size in zip(starts, sizes.tolist())]
    edges.append(torch.arange(NODES).expand(2, -1))
    edges.append(torch.full((2, EDGES - sum(each.shape[1] for each in edges)), NODES - 1))
    batch = torch.arange(GRAPHS).repeat_interleave(torch.tensor([*sizes, NODES - sizes.sum()]))
    labels = torch.cat([torch.randint(CLASSES, (GRAPHS - 1,)), torch.tensor([-100])])
    return torch.randn(NODES, WIDTH) * (batch < GRAPHS - 1)[:, None], torch.cat(edges, 1), batch, labels


def compare(name: str) -> float:
    torch.manual_seed(0)
    model = Network(name)
    first, eager = copy.deepcopy(model), copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, eager))
    strategy = ik.IpuStrategy(
        device="emulator",
        accumulation_factor=2,
        replicated_graph_count=2,
        compilation_progress_logger=lambda *_: None,
    )
    with strategy.build(model, padded_batch(), optimizer=ours) as session:
        for _ in range(UPDATES):
            batches = [padded_batch() for _ in range(MICRO_BATCHES)]
            session.run(*map(torch.cat, zip(*batches)))
            theirs.zero_grad()
            torch.stack([eager(*batch) for batch in batches]).mean().backward()
            theirs.step()
        session.sync()
    moved, differs = (
        max(float((a - b).detach().abs().max()) for a, b in zip(model.parameters(), other.parameters()))
        for other in (first, eager)
    )
    print(f"{name}: weights moved by up to {moved:.1e}, and differ from eager's by up to {differs:.1e}")
    return differs


if __name__ == "__main__":
    sys.exit(int(not all(difference <= TOLERANCE for difference in list(map(compare, LAYERS)))))
