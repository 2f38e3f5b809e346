"""The combinations of session options that PopART refuses."""

from __future__ import annotations

from collections.abc import Sequence

from ipu_kit.emulator.devices import DeviceInfo, is_ipu_target
from ipu_kit.emulator.enums import (
    AccumulateOuterFragmentSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    MergeVarUpdateType,
    ReplicatedTensorSharding,
    VirtualGraphMode,
)
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception, poplar_exception
from ipu_kit.emulator.optimizers import SGD, Optimizer
from ipu_kit.emulator.settings import SessionOptions


def refuse_first(rules: dict[str, object]) -> None:
    """Raise the first message whose condition holds."""
    for message, broken in rules.items():
        if broken:
            raise popart_exception(message)


def local_replicas(options: SessionOptions) -> int:
    return options.replicatedGraphCount if options.enableReplicatedGraphs else 1


def is_implicit_pipeline(options: SessionOptions) -> bool:
    return options.enablePipelining and not (options.useHostCopyOps and options.enableExplicitMainLoops)


def check_at_construction(options: SessionOptions, device: DeviceInfo, training: bool) -> None:
    accumulating, replicas = options.enableGradientAccumulation, local_replicas(options)
    serialization = options.batchSerializationSettings
    refuse_first(
        {
            "Gradient accumulation needs a TrainingSession.": accumulating and not training,
            "accumulationFactor and replicatedGraphCount must be at least 1.": (
                min(options.accumulationFactor, options.replicatedGraphCount) < 1
            ),
            "An accumulationFactor above 1 needs enableGradientAccumulation.": (
                options.accumulationFactor > 1 and not accumulating
            ),
            f"The device's {device.numIpus} IPUs do not divide among {replicas} replicas.": (
                replicas > 0 and device.numIpus % replicas
            ),
            "Several execution phases need VirtualGraphMode.ExecutionPhases.": (
                options.executionPhaseSettings.phases > 1
                and options.virtualGraphMode is not VirtualGraphMode.ExecutionPhases
            ),
            "aliasZeroCopy needs explicitRecomputation, and excludes implicit pipelining.": (
                options.aliasZeroCopy and (is_implicit_pipeline(options) or not options.explicitRecomputation)
            ),
            "enableExplicitMainLoops needs useHostCopyOps.": (
                options.enableExplicitMainLoops and not options.useHostCopyOps
            ),
            "A forward-only program needs implicit pipelining with gradient accumulation.": (
                options.createImplicitPipeliningFwdOnlyProgram
                and not (is_implicit_pipeline(options) and accumulating)
            ),
            "Merging collectives needs an accumulateOuterFragmentSettings.schedule other than Serial.": (
                options.replicatedCollectivesSettings.prepareScheduleForMergingCollectives
                and options.accumulateOuterFragmentSettings.schedule is AccumulateOuterFragmentSchedule.Serial
            ),
            "In training, batch serialisation with a loop needs the Backward transform context.": (
                training
                and serialization.method is BatchSerializationMethod.Loop
                and serialization.transformContext is BatchSerializationTransformContext.Forward
            ),
        }
    )
    if options.enableDistributedReplicatedGraphs:
        _check_distribution(options)


def _check_distribution(options: SessionOptions) -> None:
    total = options.globalReplicationFactor
    refuse_first(
        {
            f"globalReplicationFactor, {total}, must be at least this process's replica count.": (
                total < local_replicas(options)
            ),
            f"globalReplicaOffset must lie between 0 and {total}.": not 0
            <= options.globalReplicaOffset
            <= total,
            "With one replica in each process, enableReplicatedGraphs must be off.": (
                options.enableReplicatedGraphs and options.replicatedGraphCount == 1
            ),
        }
    )


def check_updates(options: SessionOptions, optimizer: Optimizer, state_sizes: Sequence[int]) -> None:
    """`state_sizes` counts the elements of each tensor of the optimizer's state."""
    settings, weights = options.optimizerStateTensorLocationSettings, options.weightTensorLocationSettings
    sharded = [
        each.location.replicatedTensorSharding is ReplicatedTensorSharding.On for each in (settings, weights)
    ]
    is_large = max(state_sizes, default=0) >= settings.minElementsForReplicatedTensorSharding
    is_inline = not options.enableGradientAccumulation and options.executionPhaseSettings.phases < 2
    if sharded == [True, False] and is_large and is_inline and options.getGlobalReplicationFactor() > 1:
        # PopART dies with "map::at" as it gathers the updated weight.
        raise popart_exception(
            "Sharded optimizer state beside whole weights needs enableGradientAccumulation."
        )
    if options.mergeVarUpdate is MergeVarUpdateType.Off:
        return
    if not isinstance(optimizer, SGD):
        raise popart_exception("mergeVarUpdate can merge only the updates of SGD.")
    if state_sizes:
        raise NotEmulatedError(
            "mergeVarUpdate with momentum, which names the velocity after the joined weights,"
        )


def check_at_compilation(options: SessionOptions, device: DeviceInfo) -> None:
    for name in options.engineOptions:
        if "." not in name:  # Poplar's own list of options is not public, but each is in a section.
            raise poplar_exception(f"Poplar has no engine option '{name}'.")
    sharded, io_tiles = options.virtualGraphMode is not VirtualGraphMode.Off, options.numIOTiles
    refuse_first(
        {
            "A replicatedGraphCount above 1 needs enableReplicatedGraphs.": (
                options.replicatedGraphCount > local_replicas(options)
            ),
            "Replicas in several processes need an Ipu or OfflineIpu device.": (
                options.enableDistributedReplicatedGraphs and not is_ipu_target(device)
            ),
            f"Without virtual graphs each replica has one IPU, but the device has {device.numIpus}.": (
                not sharded and device.numIpus != local_replicas(options)
            ),
            f"numIOTiles must be even, at least 32 and below the IPU's {device.tilesPerIPU} tiles.": (
                sharded and io_tiles > 0 and io_tiles not in range(32, device.tilesPerIPU, 2)
            ),
            "A buffering depth must be at least 1.": (
                min([options.defaultBufferingDepth, *options.bufferingDepthMap.values()]) < 1
            ),
        }
    )
