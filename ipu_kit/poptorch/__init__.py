"""PopTorch's public API over `Session` and the emulator, so that PopTorch programs run without the SDK.

`ipu-kit run` binds the name `poptorch` to this package. Its modules have PopTorch's names where programs use them.
"""

from __future__ import annotations

from ipu_kit.poptorch import (
    _impl,
    _logging,
    _utils,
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
from ipu_kit.poptorch._poplar_executor import PoplarExecutor, inferenceModel, load, trainingModel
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

__version__ = "3.4.0+ipu_kit"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def ipuHardwareVersion() -> int:
    raise AssertionError("This PopTorch is emulated, and has no IPU.")
