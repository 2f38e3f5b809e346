"""`ipu-kit run --check` and `--plan` for a PopART program: its first session, as a model and a strategy."""

from __future__ import annotations

from typing import Any

import onnx

from ipu_kit import emulator
from ipu_kit.emulator.session.api import Session
from ipu_kit.graph.losses import LOSS_OUTPUT
from ipu_kit.optim import Optimizer
from ipu_kit.optim.algorithms import ALGORITHMS
from ipu_kit.runtime.first_compile import reporting_errors, stop_if_asked
from ipu_kit.strategy import IpuStrategy


def stop_at_first_session() -> None:
    construct = Session.__init__

    def report(
        session: Session,
        model: Any,
        flow: Any,
        device: Any,
        shapes: Any,
        patterns: Any,
        options: Any,
        *objective: Any,
    ) -> None:
        with reporting_errors():
            # First what PopART would refuse.
            construct(session, model, flow, device, shapes, patterns, options, *objective)
            proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
            _set_outputs(proto.graph, flow.anchors(), *objective[:1])
            strategy = _strategy(options or emulator.SessionOptions(), flow.batchesPerStep(), device)
        stop_if_asked(
            strategy, proto, optimizer=_optimizer(objective[1]) if objective else None, outputs=["*"]
        )

    Session.__init__ = report  # type: ignore[method-assign, assignment]


def _set_outputs(graph: onnx.GraphProto, anchors: list[str], loss: str | None = None) -> None:
    computed = {name for node in graph.node for name in node.output}
    if loss is not None and LOSS_OUTPUT not in computed:
        graph.node.append(onnx.helper.make_node("Identity", [loss], [LOSS_OUTPUT]))
    names = [name for name in anchors if name in computed and name != loss] + [LOSS_OUTPUT] * (
        loss is not None
    )
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))


def _strategy(options: Any, batches_per_step: int, device: Any) -> IpuStrategy:
    """The options that bear on memory."""
    state = options.optimizerStateTensorLocationSettings.location
    strategy = IpuStrategy(
        device="emulator",
        batches_per_step=batches_per_step,
        accumulation_factor=options.accumulationFactor if options.enableGradientAccumulation else 1,
        replicated_graph_count=options.replicatedGraphCount if options.enableReplicatedGraphs else 1,
        enable_pipelining=options.enablePipelining,
        auto_recomputation=options.autoRecomputation,
        optimizer_state_offchip=state.storage.name == "OffChip",
        replicated_tensor_sharding=state.replicatedTensorSharding.name == "On",
    )
    if options.virtualGraphMode.name == "Auto":
        return strategy.copy(auto_split=True, num_ipus=device.numIpus)
    return strategy


def _optimizer(optimizer: Any) -> Optimizer:
    """One with the same state."""
    has_momentum, mode = optimizer._default.has_momentum, optimizer._structure["mode"].name
    if isinstance(optimizer, emulator.SGD):
        return Optimizer("momentum" if has_momentum else "sgd")
    name = next(
        name for name, rule in ALGORITHMS.items() if mode in (rule.popart_mode, *rule.popart_modes.values())
    )
    extras = (
        {"centered": mode.startswith("Centered"), "momentum": 0.9 * has_momentum} if name == "rmsprop" else {}
    )
    return Optimizer(name, **extras)
