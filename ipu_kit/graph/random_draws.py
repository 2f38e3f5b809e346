"""Random operators under recomputation, which must draw the same numbers again.

A pipeline restores an IPU's random seed for the backward pass of only one stage there, the first. A later stage of
that IPU would quietly be recomputed with another micro-batch's seed, so its draws are kept instead.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_kit import spec
from ipu_kit.graph import ops
from ipu_kit.graph.dtypes import to_code
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.stages import stage_ipus, stage_positions

_DROPOUTS = ("Dropout", "ShapedDropout")
_MASK = "dropout_mask"


def with_repeatable_draws(graph: Graph, mode: str) -> Graph:
    """Spell out each dropout that would lose its seed, so that its mask can be a checkpoint."""
    draws = _draws_without_seed(graph)
    if not draws:
        return graph
    if mode != "Pipeline":
        message = (
            f"This draws random numbers in a stage that returns to IPU {draws[0].placement.ipu}. With "
            f"auto_recomputation {mode!r} PopART would draw others for the backward pass."
        )
        problem = draws[0].problem("config", message, "Set auto_recomputation to 'Pipeline'.")
        return replace(graph, problems=[*graph.problems, problem])
    emitter = Emitter(graph)
    for node in graph.nodes:
        if node in draws and node.op in _DROPOUTS:
            _spell_out(emitter, node)
        else:
            emitter.keep(node)
    return emitter.graph


def draws_to_keep(graph: Graph) -> set[str]:
    """Those that must be checkpoints, in a graph from `with_repeatable_draws`."""
    draws = [node for node in _draws_without_seed(graph) if _MASK not in node.settings]
    masks = [node for node in graph.nodes if _MASK in node.settings and node.op == "Greater"]
    return {name for node in (*draws, *masks) for name in node.outputs if name}


def _draws_without_seed(graph: Graph) -> list[Node]:
    positions = stage_positions(graph)
    draws = [node for node in graph.nodes if node.op in ops.RANDOM]
    first_stages = dict.fromkeys(stage_ipus(graph)[:1], 0)  # The seed is made there.
    for node in sorted(draws, key=positions.__getitem__):
        first_stages.setdefault(node.placement.ipu, positions[node])
    last = max(positions.values(), default=0)
    return [node for node in draws if first_stages[node.placement.ipu] < positions[node] < last]


def _spell_out(emitter: Emitter, node: Node) -> None:
    x, ratio = node.inputs[0], node.attrs.get("ratio", 0.5)
    emitter.at(replace(node, settings={**node.settings, _MASK: True}))
    shape = node.attrs.get("shape", emitter.type(x).shape)
    draw = emitter.op("RandomUniform", [], shape=list(shape) or [1], dtype=to_code(np.dtype("float32")))
    mask = emitter.op("Greater", [emitter.reshape(draw, shape), emitter.constant(ratio, "float32")])
    emitter.at(node)
    kept = emitter.op("Mul", [x, emitter.cast(mask, emitter.type(x).dtype)])
    emitter.op("Scale", [kept], domain=spec.GRAPHCORE_DOMAIN, outputs=node.outputs[:1], scale=1 / (1 - ratio))
    for name in filter(None, node.outputs[1:]):
        emitter.identity(mask, name)
