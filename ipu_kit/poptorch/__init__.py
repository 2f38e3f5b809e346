"""PopTorch's public API over `Session` and the emulator, so that PopTorch programs run without the SDK.

`ipu-kit run` binds the name `poptorch` to this package. Its modules have PopTorch's names where programs use them.
"""

from __future__ import annotations

from ipu_kit.poptorch import (
    _poplar_executor,  # noqa: F401
    enums,
    ops,
    optim,
    options,
    poptorch_core,
    profiling,
    testing,
)
from ipu_kit.poptorch._impl import createPoptorchError, isRunningOnIpu
from ipu_kit.poptorch._logging import setLogLevel
from ipu_kit.poptorch._tracing import registerPostCompileHook, registerPreCompileHook
from ipu_kit.poptorch._utils import ICustomArgParser, registerCustomArgParser
from ipu_kit.poptorch.blocks import BeginBlock, Block, BlockFunction, module_repr, removeBlocks
from ipu_kit.poptorch.dataloader import AsynchronousDataAccessor, DataLoader
from ipu_kit.poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from ipu_kit.poptorch.executor import PoplarExecutor, inferenceModel, load, trainingModel
from ipu_kit.poptorch.hints import (
    Attribute,
    MultiConv,
    NameScope,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from ipu_kit.poptorch.ops import (
    CPU,
    cond,
    ctc_beam_search_decoder,
    custom_op,
    dynamic_slice,
    dynamic_update,
    for_loop,
    fps,
    identity_loss,
    ipu_print_tensor,
    nearest,
    nop,
    register_custom_op,
)
from ipu_kit.poptorch.option_groups import TensorLocationSettings
from ipu_kit.poptorch.options import ConfigFileError, Options
from ipu_kit.poptorch.poptorch_core import Error, NotEmulatedError, RecoverableError, UnrecoverableError
from ipu_kit.poptorch.stages import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)

__all__ = [
    "CPU",
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConfigFileError",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "HalfFloatCastingBehavior",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "NotEmulatedError",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "VariableRetrievalMode",
    "cond",
    "createPoptorchError",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "fps",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "module_repr",
    "nearest",
    "nop",
    "ops",
    "optim",
    "options",
    "poptorch_core",
    "profiling",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "register_custom_op",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "testing",
    "trainingModel",
]
__version__ = "3.4.0+ipu_kit"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def ipuHardwareVersion() -> int:
    raise AssertionError("This PopTorch is emulated, and has no IPU.")
