"""`Options` and what it holds."""

import copy
import os

import torch
from poptorch._native import ENUMS

_MODES, _CONNECTIONS = ENUMS["OutputMode"], ENUMS["ConnectionType"]


class _ProgressBar:
    compilation_time = None

    def __call__(self, progress, total):
        pass


class _Values:
    """Values that keep their type, until they are frozen. A deep copy is thawed."""

    def __init__(self, **defaults):
        self._values, self._is_frozen = defaults, False

    def _put(self, **values):
        if self._is_frozen:
            raise AttributeError("These options are in use, and frozen.")
        for key, value in values.items():
            assert isinstance(value, type(self._values.get(key, value))), f"{key} changes its type."
        self._values.update(values)
        return self

    def _freeze(self):
        self._is_frozen = True
        for member in vars(self).values():
            if isinstance(member, _Values):
                member._freeze()

    def __deepcopy__(self, memo):
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return twin


class _PopartOptions(_Values):
    def __init__(self):
        super().__init__(instrumentWithHardwareCycleCounter=False, rearrangeAnchorsOnHost=False)

    def set(self, key, value):
        self._values.pop(key, None)  # Any type goes, and a dict is replaced whole.
        return self._put(**{key: value})

    def setPatterns(self, patterns, level=2):
        return self._put(patterns=patterns, patterns_level=level)


class _TrainingOptions(_Values):
    def gradientAccumulation(self, gradient_accumulation):
        return self._put(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type):
        return self._put(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(self, mean_reduction_strategy):
        return self._put(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)


class _DistributedOptions(_Values):
    def disable(self):
        return self._put(num_distributed_processes=1, distributed_process_id=0)


class TensorLocationSettings(_Values):
    def _switch(self, key, use):
        assert isinstance(use, bool)
        return self._put(**{key: int(use)})

    def minElementsForOffChip(self, min_elements):
        return self._put(minElementsForOffChip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements):
        return self._put(minElementsForReplicatedTensorSharding=min_elements)

    def useOnChipStorage(self, use=True):
        return self._switch("onChip", use)

    def useReplicatedTensorSharding(self, use=True):
        return self._switch("useReplicatedTensorSharding", use)

    def useIOTilesToLoad(self, use=True):
        return self._switch("useIOTilesToLoad", use)

    def useIOTilesToStore(self, use=True):
        return self._switch("useIOTilesToStore", use)


class _TensorLocationOptions(_Values):
    def setActivationLocation(self, location):
        return self._put(location_activation=dict(location._values))

    def setWeightLocation(self, location):
        return self._put(location_weight=dict(location._values))

    def setOptimizerLocation(self, location):
        return self._put(location_optimizer=dict(location._values))

    def setAccumulatorLocation(self, location):
        return self._put(location_accumulator=dict(location._values))


class Stage:
    def __init__(self, *block_ids):
        self._blocks, self._ipu = block_ids, None

    def ipu(self, ipu):
        self._ipu = ipu
        return self


class PipelinedExecution:
    def __init__(self, *args):
        stages = [arg for arg in args if isinstance(arg, Stage)]
        self._places = {
            name: (index, stage._ipu) for index, stage in enumerate(stages) for name in stage._blocks
        }
        self._counts = args == (ENUMS["AutoStage"].AutoIncrement,)
        self._is_listed = bool(stages)

    def _place(self, block, ipu):
        """(stage, IPU). Unless stages are listed or counted, a block's stage is its IPU."""
        if block not in self._places:
            assert not self._is_listed, f"The block {block!r} is in no stage."
            self._places[block] = (len(self._places) + 1 if self._counts else ipu, None)
        stage, own = self._places[block]
        return stage, ipu if own is None else own

    def backendOptions(self):
        return {"execution_mode": 0}


class ShardedExecution(PipelinedExecution):
    def backendOptions(self):
        return {"execution_mode": 1}


class Options(_Values):
    def __init__(self):
        super().__init__(
            replication_factor=1,
            device_iterations=1,
            broadcast_buffers=True,
            auto_round_num_ipus=False,
            log_dir=".",
            output_mode=_MODES.Default.value,
            connection_type=_CONNECTIONS.Always.value,
            available_memory_proportion={},
        )
        self._Popart = _PopartOptions()
        self.Training = _TrainingOptions(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ENUMS["ReductionType"].Mean,
            meanAccumulationAndReplicationReductionStrategy=ENUMS["MeanReductionStrategy"].Post,
        )
        self.Distributed = _DistributedOptions(
            num_distributed_processes=int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)),
            distributed_process_id=int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)),
        )
        self.TensorLocations = _TensorLocationOptions()
        self._execution_strategy = PipelinedExecution()
        self._progress_bar, self._shows_bar = _ProgressBar(), True

    def showCompilationProgressBar(self, show=True):
        self._shows_bar = show
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        return self._put(auto_round_num_ipus=auto_round_num_ipus)

    def deviceIterations(self, device_iterations):
        return self._put(device_iterations=device_iterations)

    def setExecutionStrategy(self, strategy):
        self._execution_strategy = strategy
        return self

    def setAvailableMemoryProportion(self, available_memory_proportion):
        shares = {int(key[len("IPU") :]): share for key, share in available_memory_proportion.items()}
        return self._put(available_memory_proportion=shares)

    def replicationFactor(self, replication_factor):
        return self._put(replication_factor=replication_factor)

    def broadcastBuffers(self, broadcast_buffers=True):
        return self._put(broadcast_buffers=broadcast_buffers)

    def logDir(self, log_dir):
        return self._put(log_dir=log_dir)

    def enableExecutableCaching(self, path):
        self._Popart.set("enableEngineCaching", path is not None)
        if path is not None:
            self._Popart.set("cachePath", path)
        return self

    def useIpuModel(self, use_model):
        return self._put(use_model=use_model)

    def connectionType(self, connection_type):
        return self._put(connection_type=connection_type.value)

    def useOfflineIpuTarget(self, ipu_version=2):
        return self.connectionType(_CONNECTIONS.Never)._put(ipu_version=ipu_version)

    def outputMode(self, output_mode, output_return_period=None):
        return self._put(output_mode=output_mode.value)

    def randomSeed(self, random_seed):
        torch.manual_seed(random_seed)
        return self._put(random_seed=random_seed)

    def disableModuleNamescope(self):
        return self

    def toDict(self):
        assert self._values["output_mode"] != _MODES.Default, "No output mode is set."
        result = {**self._execution_strategy.backendOptions(), **self._Popart._values}
        for group in (self, self.Training, self.Distributed, self.TensorLocations):
            assert result.keys().isdisjoint(group._values), "An option is set in two places."
            result.update(group._values)
        return {**result, "compilation_progress_bar_fn": self._progress_bar} if self._shows_bar else result

    def clone(self):
        return copy.deepcopy(self)
