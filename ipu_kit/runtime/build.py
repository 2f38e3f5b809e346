"""What `IpuStrategy.build`, `check` and `plan` do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ConfigError, IpuKitError, Problem, raise_problems
from ipu_kit.runtime.devices import announce, choose_device
from ipu_kit.runtime.intake import Request, take_in
from ipu_kit.runtime.launch import Launch, current_launch
from ipu_kit.runtime.popart.backend import PopartBackend
from ipu_kit.runtime.prepare import Prepared, prepare
from ipu_kit.runtime.session import Session
from ipu_kit.strategy.rules import config_problems

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


def build(strategy: IpuStrategy, model: Any, inputs: Any = None, **arguments: Any) -> Session:
    request = Request(model, inputs, **arguments)
    launch = current_launch()
    strategy = _with_launchers_replicas(strategy, launch)
    prepared, problems = _try_to_prepare(strategy, request, launch.world_size)
    raise_problems(problems)
    assert prepared is not None
    device = choose_device(strategy, prepared.num_ipus, launch)
    announce(device)
    return Session(prepared, PopartBackend(prepared, device, launch), request.module, launch)


def check(
    strategy: IpuStrategy, model: Any, inputs: Any = None, *, verify: bool = False, **arguments: Any
) -> list[Problem]:
    return _try_to_prepare(strategy, Request(model, inputs, **arguments))[1]


def _try_to_prepare(
    strategy: IpuStrategy, request: Request, processes: int = 1
) -> tuple[Prepared | None, list[Problem]]:
    """Even where the model cannot be captured at all, the strategy's own faults are listed with it."""
    try:
        prepared = prepare(strategy, take_in(strategy, request), processes)
    except IpuKitError as error:
        problem = Problem("config" if isinstance(error, ConfigError) else "capture", str(error))
        return None, [*config_problems(strategy, training=request.training), *(error.problems or [problem])]
    return prepared, prepared.graph.problems


def _with_launchers_replicas(strategy: IpuStrategy, launch: Launch) -> IpuStrategy:
    if launch.local_replicas is None:
        return strategy
    if strategy.to_dict().get("replicated_graph_count", launch.local_replicas) != launch.local_replicas:
        raise ConfigError(
            f"replicated_graph_count is {strategy.replicated_graph_count}, but {launch.launcher} gives each "
            f"instance {launch.local_replicas} replicas. Leave the option out."
        )
    return strategy.copy(replicated_graph_count=launch.local_replicas)
