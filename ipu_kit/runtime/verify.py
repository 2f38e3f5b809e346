"""Compares one step of a session with eager PyTorch, and names the first scope that differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ipu_kit.backends.base import open_backend
from ipu_kit.capture.example import Example
from ipu_kit.capture.tensors import to_numpy
from ipu_kit.errors import ConfigError, Problem
from ipu_kit.graph.ir import Graph, Port
from ipu_kit.graph.precision import has_half
from ipu_kit.host.launch import Launch
from ipu_kit.optim import Optimizer
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.optim.settings import StateSettings
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.prepare.request import Request
from ipu_kit.quant import quantization_report
from ipu_kit.runtime.eager_reference import Reference, run_eager
from ipu_kit.runtime.measurement import without_dropout
from ipu_kit.runtime.verify_half import half_problems, in_fp32
from ipu_kit.session.session import Session
from ipu_kit.strategy import IpuStrategy

_FP32_TOLERANCE, _FP16_TOLERANCE = 1e-4, 3e-2
# A gradient that is zero in exact arithmetic, such as that of attention's key bias, is all rounding noise.
_NOISE_SHARE = 1e-2


@dataclass(frozen=True)
class _Tolerance:
    relative: float  # to the tensor's largest magnitude
    absolute: float = 0.0

    def excess(self, actual: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float | None:
        """The largest difference over the largest magnitude, if it is more than is allowed."""
        actual, expected = (np.asarray(array, np.float64).ravel() for array in (actual, expected))
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        with np.errstate(invalid="ignore"):
            difference = np.where(same, 0.0, np.abs(actual - expected)).max(initial=0.0)
        scale = max(_magnitude(expected), floor, float(np.finfo(np.float32).tiny))
        return None if difference <= self.relative * scale + self.absolute else float(difference / scale)


def verify_on_emulator(prepared: Prepared, request: Request, example: Example | None) -> list[Problem]:
    """Compare the graph in fp32 with eager PyTorch, and then its fp16 with that, to tell the two faults apart."""
    if not has_half(prepared.graph):
        return verify(_on_one_emulated_micro_batch(prepared), request, example)
    if example is None:
        raise ConfigError("Comparing fp16 with fp32 needs data to run on. Pass an example as `inputs`.")
    wide = in_fp32(prepared)
    problems = (
        verify(_on_one_emulated_micro_batch(wide), request, example) if request.module is not None else []
    )
    return problems or half_problems(prepared, wide.graph, example)


def _on_one_emulated_micro_batch(prepared: Prepared) -> Prepared:
    """The same graph, without the batching that would only repeat the comparison, or a device to wait for."""
    kept = ("custom_ops", "patterns", "loss_scaling")
    strategy = IpuStrategy(
        device="emulator",
        num_ipus=prepared.ipus_per_replica,
        compilation_progress_logger=lambda *_: None,
        **{name: getattr(prepared.strategy, name) for name in kept},
    )
    return replace(
        prepared,
        strategy=strategy,
        step=replace(prepared.step, accumulation_factor=1, replicas=1, batches_per_step=1),
    )


def verify(
    prepared: Prepared,
    request: Request,
    example: Example | None,
    *,
    rtol: float | None = None,
    atol: float = 0.0,
) -> list[Problem]:
    """`example` is cut or repeated to the rows of one update. Dropout is off on both sides."""
    if request.module is None or example is None:
        raise ConfigError(
            "Only a torch model can be compared with eager PyTorch. Check this one without verify."
        )
    probe = _probe(prepared)
    random = next((node for node in probe.graph.nodes if node.op.startswith("Random")), None)
    if random is not None:
        message = "This draws random numbers, so its results cannot be compared with eager PyTorch's."
        return [random.problem("verify", message, "Switch the randomness off for the comparison.")]

    step = probe.step
    example = example.step(step.micro_batch_size, step.micro_batches) if step.batched else example
    # Also the weights that the graph gives no gradient: torch may give them one.
    trained = prepared.optimizer.requested if prepared.optimizer else ()
    reference = run_eager(request, _split(example, step.micro_batches), trained)
    tolerance = _Tolerance(_default_tolerance(probe.graph) if rtol is None else rtol, atol)
    outputs, gradients = _run(probe, request, example)
    return _output_problems(probe, request, example, outputs, reference, tolerance) or _gradient_problems(
        gradients, reference, tolerance
    )


def _probe(prepared: Prepared) -> Prepared:
    """After one update from rest, the velocity of SGD with momentum is exactly the gradient."""
    graph = without_dropout(prepared.graph)
    if prepared.optimizer is None:
        return replace(prepared, graph=graph)
    shapes = {name: graph.state[name].shape for name in prepared.optimizer.trained}
    optimizer = BoundOptimizer(Optimizer("sgd", lr=1e-6, momentum=0.9), dict.fromkeys(shapes), shapes)
    settings = StateSettings(loss_scaling=prepared.state_settings.loss_scaling)
    step = replace(prepared.step, batches_per_step=1)
    return replace(prepared, graph=graph, step=step, optimizer=optimizer, state_settings=settings)


def _split(example: Example, count: int) -> list[Example]:
    if count == 1:
        return [example]
    parts = {name: tensor.chunk(count) for name, tensor in example.tensors.items()}
    return [
        example.with_tensors({name: part[index] for name, part in parts.items()}) for index in range(count)
    ]


def _default_tolerance(graph: Graph) -> float:
    # Each quantised layer adds its own error to what it is given.
    quantization = sum(layer.relative_error or 0.0 for layer in quantization_report(graph))
    return (_FP16_TOLERANCE if has_half(graph) else _FP32_TOLERANCE) + 2 * quantization


def _run(probe: Prepared, request: Request, example: Example) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The outputs in the device's dtypes, and the gradients."""
    unconverted = replace(
        probe.graph,
        outputs=[
            replace(port, host_dtype=probe.graph.types[port.tensor].dtype.name)
            for port in probe.graph.outputs
        ],
    )
    prepared, launch = replace(probe, graph=unconverted), Launch()
    with Session(prepared, open_backend(prepared, request, launch), request.module, launch) as session:
        results = session.run(**{name: to_numpy(tensor, name) for name, tensor in example.tensors.items()})
        state = session.optimizer_state_dict("popart") if probe.optimizer else {}
    return results, {key.partition("___")[2]: velocity for key, velocity in state.items()}


def _output_problems(
    probe: Prepared,
    request: Request,
    example: Example,
    outputs: Mapping[str, np.ndarray],
    reference: Reference,
    tolerance: _Tolerance,
) -> list[Problem]:
    for name in filter(reference.outputs.__contains__, outputs):
        excess = tolerance.excess(outputs[name], _array(torch.stack(reference.outputs[name])))
        if excess is not None:
            scope = _first_different_scope(probe, request, example, reference, tolerance)
            message = f"The output {name!r} {_differs(excess, tolerance)}"
            return [
                Problem(
                    "verify", message + " The difference starts here." * bool(scope), _fix(probe.graph), scope
                )
            ]
    return []


def _first_different_scope(
    probe: Prepared, request: Request, example: Example, reference: Reference, tolerance: _Tolerance
) -> str:
    """The first module whose result in eager PyTorch is none of the tensors that leave its scope in the graph."""
    exits = _tensors_leaving_modules(probe.graph)
    tensors = dict.fromkeys(tensor for names in exits.values() for tensor in names)
    anchored = replace(
        probe.graph, outputs=[*probe.graph.outputs, *(Port(f"@{name}", name, "") for name in tensors)]
    )
    first = _split(example, probe.step.micro_batches)[0]
    results, _ = _run(_on_one_emulated_micro_batch(replace(probe, graph=anchored)), request, first)
    for path, expected in reference.module_results:
        candidates = [
            results[f"@{name}"] for name in exits[path] if probe.graph.types[name].shape == expected.shape
        ]
        if candidates and all(
            tolerance.excess(actual, _array(expected)) is not None for actual in candidates
        ):
            return path
    return ""


def _tensors_leaving_modules(graph: Graph) -> dict[str, list[str]]:
    consumers, outputs = graph.consumers(), {port.tensor for port in graph.outputs}
    exits: dict[str, list[str]] = defaultdict(list)
    for node in graph.data_nodes():
        for name in filter(None, node.outputs):
            readers = [reader.scope.chain() for reader in consumers[name]]
            for link in node.scope.chain():
                if name in outputs or any(link not in chain for chain in readers):
                    for path in link.module_paths:
                        exits[".".join(path)].append(name)
    return exits


def _gradient_problems(
    gradients: Mapping[str, Any], reference: Reference, tolerance: _Tolerance
) -> list[Problem]:
    expected = {name: _array(gradient) for name, gradient in reference.gradients.items()}
    floor = _NOISE_SHARE * max(map(_magnitude, expected.values()), default=0.0)
    for name in _in_backward_order({**expected, **gradients}, reference.module_results):
        zeros = np.zeros_like(expected.get(name, gradients.get(name)))
        excess = tolerance.excess(gradients.get(name, zeros), expected.get(name, zeros), floor)
        if excess is not None:
            message = f"The gradient of {name!r}, the first to differ going backwards, {_differs(excess, tolerance)}"
            fix = (
                "Look at the operators between this scope and the next. PopART passes no gradient at the bounds of "
                "a clamp and a whole one to each tie of a maximum, and in fp16 small gradients need loss_scaling."
            )
            return [Problem("verify", message, fix, name.rpartition(".")[0])]
    return []


def _in_backward_order(names: Mapping[str, Any], module_results: Sequence[tuple[str, Any]]) -> Iterator[str]:
    finished = {path: index for index, (path, _) in enumerate(module_results) if path}
    return iter(sorted(names, key=lambda name: -finished.get(name.rpartition(".")[0], -1)))


def _differs(excess: float, tolerance: _Tolerance) -> str:
    return f"differs from eager PyTorch's by {excess:.2g} of its largest value; {tolerance.relative:.2g} is allowed."


def _fix(graph: Graph) -> str:
    if _default_tolerance(graph) > _FP32_TOLERANCE:
        return "Give this scope `precision: fp32` and no `quantize`."
    return (
        "Look for state that changes between calls, values that pass through Python or NumPy, "
        "or integers beyond 32 bits."
    )


def _array(tensor: torch.Tensor) -> np.ndarray:
    return to_numpy(tensor, "A result of the model")


def _magnitude(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0.0))
