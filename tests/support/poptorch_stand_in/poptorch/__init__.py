"""A stand-in for the SDK's `poptorch`, with the part of its API that ipu_kit uses. It computes with eager torch.

It follows PopTorch 3.4's source, quirks included, and a test holds its names and signatures to the API table.
Tests steer and inspect it through `_machine`.
"""

from poptorch import _machine, optim
from poptorch._executor import PoplarExecutor
from poptorch._native import ENUMS, Error, RecoverableError, UnrecoverableError
from poptorch._ops import (
    Block,
    NameScope,
    identity_loss,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
)
from poptorch.options import Options, PipelinedExecution, ShardedExecution, Stage, TensorLocationSettings

globals().update(ENUMS)
__version__ = "3.4.0"
__all__ = [
    "Block",
    "Error",
    "NameScope",
    "Options",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
    "UnrecoverableError",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "optim",
    "recomputationCheckpoint",
    "serializedMatMul",
    "set_available_memory",
    "trainingModel",
]


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options, True, __version__, optimizer)


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options, False, __version__)


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= _machine.ipus


def ipuHardwareVersion():
    assert _machine.ipus, "This host has no IPU."
    return 2
