"""What `IpuStrategy.build`, `check` and `plan` do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ipu_kit.backends.base import open_backend
from ipu_kit.backends.poptorch import options as poptorch_options
from ipu_kit.backends.preflight import preflight_problems
from ipu_kit.errors import ConfigError, IpuKitError, Problem, raise_problems
from ipu_kit.graph.ir import WRITTEN_PORT
from ipu_kit.host.launch import Launch, current_launch
from ipu_kit.host.memory import naming_host_memory, physical_memory
from ipu_kit.prepare.advice import make_plan, memory_problems
from ipu_kit.prepare.frontend import Captured, Lowered, capture, lower, value_problems
from ipu_kit.prepare.prepared import Prepared, prepare
from ipu_kit.prepare.request import Request
from ipu_kit.runtime.verify import verify_on_emulator
from ipu_kit.session.session import Session
from ipu_kit.strategy.rules import config_problems

if TYPE_CHECKING:
    from ipu_kit.plan import Plan
    from ipu_kit.strategy import IpuStrategy

_LARGEST_HOST = 1 << 41  # bytes. `check` does not know the host that will run the job.


@naming_host_memory()
def build(strategy: IpuStrategy, model: Any, inputs: Any = None, **arguments: Any) -> Session:
    request, launch = _request(model, inputs, arguments), current_launch()
    strategy = _with_launchers_replicas(strategy, launch)
    with _listing_config_problems(strategy, request):
        prepared = prepare(strategy, _lowered(strategy, model, request), launch.world_size)
    problems = prepared.graph.problems or value_problems(prepared.graph, prepared.lowered, request)
    raise_problems([*problems, *preflight_problems(prepared)])
    if strategy.device != "offline":
        raise_problems(_step_size_problems(prepared, physical_memory()))
    return Session(prepared, open_backend(prepared, request, launch), request.module, launch)


def check(
    strategy: IpuStrategy, model: Any, inputs: Any = None, *, verify: bool = False, **arguments: Any
) -> list[Problem]:
    request = _request(model, inputs, arguments)
    try:
        with _listing_config_problems(strategy, request):
            lowered = _lowered(strategy, model, request)
            prepared = prepare(strategy, lowered)
        in_data = (
            [] if prepared.lowered.problems else value_problems(prepared.graph, prepared.lowered, request)
        )
        problems = [
            *prepared.graph.problems,
            *in_data,
            *preflight_problems(prepared),
            *memory_problems(prepared),
            *_step_size_problems(prepared, _LARGEST_HOST),
        ]
        return problems or (_verify(strategy, lowered) if verify else [])
    except IpuKitError as error:
        return _problems_of(error)


def plan(strategy: IpuStrategy, model: Any, inputs: Any = None, **arguments: Any) -> Plan:
    request = _request(model, inputs, arguments)
    with _listing_config_problems(strategy, request):
        lowered = _lowered(strategy, model, request)
        return make_plan(strategy, lowered)


def _request(model: Any, inputs: Any, arguments: dict[str, Any]) -> Request:
    """A caller whose strategy depends on what the model does captures it first, and passes that as the model."""
    return model.request if isinstance(model, Captured) else Request(model, inputs, **arguments)


def _lowered(strategy: IpuStrategy, model: Any, request: Request) -> Lowered:
    return lower(strategy, model if isinstance(model, Captured) else capture(strategy, request))


def to_poptorch(strategy: IpuStrategy, *, training: bool) -> Any:
    return poptorch_options.to_poptorch(strategy, training=training)


def prepare_all_outputs(strategy: IpuStrategy, lowered: Lowered) -> Prepared:
    """For a comparison, in training too."""
    observed = lowered.request.observed_scopes
    # A write to an input would reach the example.
    ports = [port for port in lowered.graph.outputs if not port.name.startswith(WRITTEN_PORT)]
    graph = replace(lowered.graph, outputs=[port for port in ports if port.name not in observed])
    names = lowered.request.outputs or [port.name for port in graph.outputs if not port.is_internal]
    request = replace(lowered.request, outputs=names, observe=())
    # The reference takes the mean of the micro-batches' own losses.
    strategy = strategy.copy(loss_normalization="micro_batch", gradient_reduction="mean")
    return prepare(strategy, replace(lowered, request=request, graph=graph, weighs_targets=False))


@naming_host_memory()
def _verify(strategy: IpuStrategy, lowered: Lowered) -> list[Problem]:
    return verify_on_emulator(prepare_all_outputs(strategy, lowered), lowered.request, lowered.example)


@contextmanager
def _listing_config_problems(strategy: IpuStrategy, request: Request) -> Iterator[None]:
    """Even where the model cannot be captured at all, the strategy's own faults are listed with it."""
    try:
        with naming_host_memory():
            yield
    except IpuKitError as error:
        own = config_problems(strategy, training=request.training)
        if own:
            raise_problems(list(dict.fromkeys([*own, *_problems_of(error)])))
        raise


def _step_size_problems(prepared: Prepared, memory: int) -> list[Problem]:
    graph = prepared.graph
    tensors = {port.tensor for port in (*graph.inputs, *graph.outputs)} & graph.types.keys()
    needed = prepared.step.micro_batches * sum(graph.types[name].nbytes for name in tensors)
    if needed <= memory:
        return []
    message = f"A call's inputs and outputs take {needed / 1e9:,.0f} GB, more than the host's memory."
    return [Problem("config", message, f"Lower its rows, now {prepared.step}.")]


def _problems_of(error: IpuKitError) -> list[Problem]:
    return error.problems or [Problem("config" if isinstance(error, ConfigError) else "capture", str(error))]


def _with_launchers_replicas(strategy: IpuStrategy, launch: Launch) -> IpuStrategy:
    if launch.local_replicas is None:
        return strategy
    if strategy.to_dict().get("replicated_graph_count", launch.local_replicas) != launch.local_replicas:
        raise ConfigError(
            f"replicated_graph_count is {strategy.replicated_graph_count}, but {launch.launcher} gives each "
            f"instance {launch.local_replicas} replicas. Leave the option out."
        )
    return strategy.copy(replicated_graph_count=launch.local_replicas)
