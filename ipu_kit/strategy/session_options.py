"""From a strategy to PopART's SessionOptions, by way of plain data that can be compared, hashed and sent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ipu_kit.strategy import popart_types
from ipu_kit.strategy.paddle_aliases import ALIASES, popart_values
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy.ipu_strategy import IpuStrategy

OUTER_SCHEDULE = "accumulateOuterFragmentSettings.schedule"
STATE_STORAGE = "optimizerStateTensorLocationSettings.location.storage"
STATE_SHARDING = "optimizerStateTensorLocationSettings.location.replicatedTensorSharding"
# The runtime sets these, from cache_path.
CACHE_PATHS = ("cachePath", "enableEngineCaching")


def requests(strategy: IpuStrategy) -> Iterator[tuple[str, str, Any]]:
    """(the user's name for it, path, value) for each PopART option set by an alias or in popart_options."""
    given = strategy.to_dict()
    for name in filter(ALIASES.__contains__, given):
        for path, value in popart_values(name, given[name]).items():
            yield name, popart_types.canonical(path), value
    for path, value in popart_types.check_popart_options(given.get("popart_options", {})).items():
        yield f"popart_options.{path}", popart_types.canonical(path), value


def requested_values(strategy: IpuStrategy) -> dict[str, Any]:
    """The PopART options that the user set directly, by path."""
    values: dict[str, Any] = {}
    for _, path, value in requests(strategy):
        _merge(values, path, value)
    return values


def has_virtual_graphs(strategy: IpuStrategy, ipus_per_replica: int) -> bool:
    """PopART reserves IO tiles only with virtual graphs, so those need them on one IPU too."""
    return ipus_per_replica > 1 or requested_values(strategy).get("numIOTiles", 0) > 0


def shards_over_replicas(strategy: IpuStrategy) -> bool:
    asked = "ReplicatedTensorSharding.On" in requested_values(strategy).values()
    return strategy.replicated_graph_count > 1 and (strategy.replicated_tensor_sharding or asked)


def accumulates(strategy: IpuStrategy) -> bool:
    """Whether training has accumulators. Without them PopART crashes on the update of a sharded tensor."""
    return strategy.accumulation_factor > 1 or (
        strategy.runtime == "popart" and shards_over_replicas(strategy)
    )


def sharding_domains(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that keep each tensor's shards within one of several processes, whose host needs it whole."""
    if "ReplicatedTensorSharding.On" not in values.values():
        return {}
    group = {"type": "CommGroupType.Consecutive", "replicaGroupSize": values["replicatedGraphCount"]}
    return {
        f"{kind}TensorLocationSettings.location.shardingDomain.{name}": value
        for kind in ("activation", "weight", "optimizerState", "accumulator")
        for name, value in group.items()
    }


def derived_values(
    strategy: IpuStrategy, *, training: bool, ipus_per_replica: int, pipelined: bool
) -> dict[str, Any]:
    """The PopART options that follow from the strategy's own, and which a request cannot change."""
    accumulation = StepShape.of(strategy).accumulation(training)
    reduction = strategy.gradient_reduction if training else "mean"
    is_placed = has_virtual_graphs(strategy, ipus_per_replica)
    return {
        "accumulationFactor": accumulation,
        "enableGradientAccumulation": training and accumulates(strategy),
        "replicatedGraphCount": strategy.replicated_graph_count,
        "enableReplicatedGraphs": strategy.replicated_graph_count > 1,
        "accumulationAndReplicationReductionType": f"ReductionType.{reduction.capitalize()}",
        "constantWeights": False,
        "enablePipelining": pipelined,
        "virtualGraphMode": "VirtualGraphMode.Manual" if is_placed else "VirtualGraphMode.Off",
        "enableStochasticRounding": strategy.enable_stochastic_rounding,
        "enableFloatingPointChecks": strategy.enable_floating_point_checks,
        **_partials(strategy),
        **(_training_values(strategy) if training else {}),
    }


def _partials(strategy: IpuStrategy) -> dict[str, Any]:
    if not strategy.enable_half_partial:
        return {}
    return {"partialsTypeMatMuls": "half", "convolutionOptions": {"partialsType": "half"}}


def _training_values(strategy: IpuStrategy) -> dict[str, Any]:
    shards_state = strategy.replicated_tensor_sharding and strategy.replicated_graph_count > 1
    candidates = [
        (strategy.loss_scaling == "auto", "automaticLossScalingSettings.enabled", True),
        (
            strategy.auto_recomputation,
            "autoRecomputation",
            f"RecomputationType.{strategy.auto_recomputation}",
        ),
        (strategy.optimizer_state_offchip, STATE_STORAGE, "TensorStorage.OffChip"),
        (shards_state, STATE_SHARDING, "ReplicatedTensorSharding.On"),
        # A checkpoint needs the generator's state to repeat the rounding.
        (strategy.enable_stochastic_rounding, "enableLoadAndOffloadRNGState", True),
    ]
    return {path: value for applies, path, value in candidates if applies}


def session_option_values(
    strategy: IpuStrategy, *, training: bool, ipus_per_replica: int, pipelined: bool
) -> dict[str, Any]:
    """Dotted SessionOptions paths and their JSON-able values, enums as "Enum.Member".

    The strategy must have passed `config_problems`. Inference has no accumulation: the caller multiplies
    batches per step by the factor instead.
    """
    values = {path: value for path, value in requested_values(strategy).items() if path not in CACHE_PATHS}
    if not training:
        values.pop("automaticLossScalingSettings.enabled", None)
    derived = derived_values(
        strategy, training=training, ipus_per_replica=ipus_per_replica, pipelined=pipelined
    )
    for path, value in derived.items():
        _merge(values, path, value)
    if training and pipelined and strategy.max_grad_norm is not None:
        # PopART cannot clip under its default schedule, which updates one IPU after another. Under the two
        # overlapping ones, outlining often leaves it with a cycle.
        values.setdefault(OUTER_SCHEDULE, "AccumulateOuterFragmentSchedule.Scheduler")
    return values


def _merge(values: dict[str, Any], path: str, value: Any) -> None:
    values[path] = {**values.get(path, {}), **value} if isinstance(value, dict) else value


def make_session_options(popart: Any, values: Mapping[str, Any]) -> Any:
    """A `popart.SessionOptions` that holds `values`. `popart` is the real module or the emulator."""
    return _instance(popart, "SessionOptions", values)


def _instance(popart: Any, class_name: str, values: Mapping[str, Any]) -> Any:
    instance = getattr(popart, class_name)()
    for path, value in values.items():
        _assign(instance, path, _native(popart, popart_types.leaves(class_name)[path]["type"], value))
    return instance


def _assign(owner: Any, path: str, value: Any) -> None:
    """Set a nested member and write each level back, since a binding may hand out a copy."""
    name, _, rest = path.partition(".")
    if rest:
        member = getattr(owner, name)
        _assign(member, rest, value)
        value = member
    setattr(owner, name, value)


def _native(popart: Any, cpp_type: str, value: Any) -> Any:
    container, item_type = popart_types.container_of(cpp_type)
    if container == "map":
        return {key: _native(popart, item_type, item) for key, item in value.items()}
    if container:
        items = [_native(popart, item_type, item) for item in value]
        return set(items) if container == "set" else items
    if popart_types.is_enum(cpp_type):
        return getattr(getattr(popart, cpp_type), value.rpartition(".")[2])
    if popart_types.is_class(cpp_type):
        return _instance(popart, cpp_type, value)
    return float(value) if cpp_type in popart_types.FLOAT_TYPES else value
