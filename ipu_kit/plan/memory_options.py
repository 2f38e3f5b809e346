"""Memory options: changes to a strategy that could save memory. Planning again with one shows whether it does."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ipu_kit.graph import memory_proportion
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.ops import PRODUCTS
from ipu_kit.graph.relayout import state_name, weight_behind
from ipu_kit.graph.updates import updates
from ipu_kit.plan.hardware import DEFAULT_MEMORY_PROPORTION
from ipu_kit.plan.setup import Setup

_LOW_PROPORTION = 0.15
_SERIAL_FACTOR = 4
_TRAINING_BYTES = 12  # for each element: a gradient and Adam's two moments
_SHARD_SHARE = 0.5  # of an IPU's memory, that one shard may take


@dataclass(frozen=True)
class MemoryOption:
    description: str
    options: dict[str, Any]
    changes_graph: bool = False
    row_share: float = 1.0


def memory_options(graph: Graph, setup: Setup, rows: int, ipu: int) -> Iterator[MemoryOption]:
    """`rows` is the micro-batch size, and `ipu` the fullest IPU."""
    strategy = setup.strategy
    if any(graph.types[name].dtype == "float32" for name in graph.weights) and not strategy.enable_fp16:
        yield MemoryOption(
            "Hold weights and activations in fp16: `enable_fp16: true`", {"enable_fp16": True}, True
        )
    if rows > 1 and not updates(graph):  # State has a shape of its own.
        factor = -(-strategy.accumulation_factor * rows // (rows // 2))
        options = {"micro_batch_size": rows // 2, "accumulation_factor": factor}
        description = (
            f"Use smaller micro-batches: `micro_batch_size: {rows // 2}`, `accumulation_factor: {factor}`"
        )
        yield MemoryOption(description, options, row_share=rows // 2 / rows)
    yield from _training_options(graph, setup) if setup.training else _inference_options(graph, setup)
    yield from _scratch_options(graph, setup, ipu)
    yield from _sharding_options(graph, setup)


def _training_options(graph: Graph, setup: Setup) -> Iterator[MemoryOption]:
    strategy = setup.strategy
    if not strategy.optimizer_state_offchip:
        description = "Keep optimizer state in streaming memory: `optimizer_state_offchip: true`"
        yield MemoryOption(description, {"optimizer_state_offchip": True})
    if strategy.replicated_graph_count > 1 and not strategy.replicated_tensor_sharding:
        description = "Divide optimizer state among the replicas: `replicated_tensor_sharding: true`"
        yield MemoryOption(description, {"replicated_tensor_sharding": True})
    if setup.state_settings.accl1_type is None:
        yield MemoryOption(
            "Keep the optimizer's first state tensor in fp16: `accl1_type: fp16`", {"accl1_type": "FLOAT16"}
        )
    if setup.accumulating and setup.state_settings.accum_type is None:
        yield MemoryOption("Accumulate gradients in fp16: `accum_type: fp16`", {"accum_type": "FLOAT16"})
    if blocks := _repeated_blocks(graph):
        options = _with_setting(setup, blocks, recompute=True)
        yield MemoryOption(f"Recompute activations: `recompute: true` on {blocks}", options, True)


def _inference_options(graph: Graph, setup: Setup) -> Iterator[MemoryOption]:
    if not any(node.settings.get("quantize") for node in graph.nodes):
        options = _with_setting(setup, "**", quantize="int8")
        yield MemoryOption("Store matmul weights as integers: `quantize: int8` on **", options, True)


def _scratch_options(graph: Graph, setup: Setup, ipu: int) -> Iterator[MemoryOption]:
    nodes = [node for node in graph.nodes if node.placement.ipu == ipu and node.op in PRODUCTS | {"Gather"}]
    proportions = [node.attrs.get(memory_proportion.ATTRIBUTE, DEFAULT_MEMORY_PROPORTION) for node in nodes]
    if max(proportions, default=0) > _LOW_PROPORTION:
        description = f"Give matmuls less working memory: `available_memory_proportion: {_LOW_PROPORTION}`"
        yield MemoryOption(description, {"available_memory_proportion": _LOW_PROPORTION}, True)
    if not setup.strategy.enable_half_partial:
        yield MemoryOption(
            "Keep partial sums in fp16: `enable_half_partial: true`", {"enable_half_partial": True}
        )
    if scopes := _readers_of_largest_matrix(graph, nodes):
        description = (
            f"Run the largest layer in slices: `serialize: {_SERIAL_FACTOR}` on {' and '.join(scopes)}"
        )
        yield MemoryOption(description, _with_setting(setup, *scopes, serialize=_SERIAL_FACTOR), True)


def _sharding_options(graph: Graph, setup: Setup) -> Iterator[MemoryOption]:
    """For a weight so large that no cut between layers can help."""
    updated = updates(graph)
    whole = [
        name
        for name, weight in graph.weights.items()
        if (weight.trainable or not setup.training) and name not in updated
    ]
    if setup.strategy.mesh or not whole:
        return
    tensor = max(whole, key=lambda name: graph.types[name].size)
    type_, name = graph.types[tensor], state_name(graph, tensor)
    held = type_.size * (type_.dtype.itemsize + setup.training * _TRAINING_BYTES)
    shards = 2 ** math.ceil(math.log2(max(1, held / (setup.target.capacity * _SHARD_SHARE))))
    scope, _, parameter = name.rpartition(".")
    if shards > 1 and scope:
        shape = graph.state[name].shape
        mapping = [0 if axis == shape.index(max(shape)) else -1 for axis in range(len(shape))]
        description = (
            f"Spread the largest weight over IPUs: `mesh: [{shards}]`, "
            f"and `shard: {{{parameter}: {mapping}}}` on {scope}"
        )
        options = {
            "mesh": [shards],
            "num_ipus": None,
            **_with_setting(setup, scope, shard={parameter: mapping}),
        }
        yield MemoryOption(description, options, True)


def _with_setting(setup: Setup, *patterns: str, **setting: Any) -> dict[str, Any]:
    scopes = setup.strategy.scopes
    return {"scopes": {**scopes, **{pattern: {**scopes.get(pattern, {}), **setting} for pattern in patterns}}}


def _repeated_blocks(graph: Graph) -> str | None:
    """A pattern for the outermost numbered scopes, such as `encoder.layer.*`, that cover the most nodes."""
    counts: Counter[tuple[str, ...]] = Counter()
    for node in graph.nodes:
        path = node.scope.path
        depth = next((depth for depth, name in enumerate(path) if name.isdigit()), None)
        if depth is not None and not node.settings.get("recompute"):
            counts[path[:depth]] += 1
    if not counts:
        return None
    largest = counts.most_common(1)[0][0]
    # Such as a ResNet's layer1 to layer4, or the two halves of a sequence-to-sequence model.
    alike = [path for path in counts if len(path) == len(largest)]
    choices = [list(dict.fromkeys(names)) for names in zip(*alike)]
    return ".".join([*(names[0] if len(names) == 1 else f"{{{','.join(names)}}}" for names in choices), "*"])


def _readers_of_largest_matrix(graph: Graph, nodes: list[Node]) -> list[str]:
    producers = graph.producers()
    readers: dict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes:
        for name in node.inputs[:2] if node.scope.path and not node.settings.get("serialize") else ():
            if found := weight_behind(graph, producers, name):
                readers[found[0]][str(node.scope)] = None
    return list(readers[max(readers, key=lambda name: graph.types[name].size)]) if readers else []
