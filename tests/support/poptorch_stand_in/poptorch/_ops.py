"""The calls that a model makes while it is traced. They compute nothing, and leave notes on the trace."""

from collections import namedtuple

import torch
from poptorch._native import ENUMS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

Note = namedtuple("Note", "what scope stage ipu detail")


class Trace(TorchDispatchMode):
    """One forward pass. Where the CPU has no fp16 kernel, it computes in fp32 and rounds."""

    current = None

    def __init__(self, strategy):
        super().__init__()
        self.strategy, self.place, self.scopes, self.notes, self.loss = strategy, (0, 0), [], [], None

    def __enter__(self):
        Trace.current = self
        return super().__enter__()

    def __exit__(self, *exception):
        Trace.current = None
        return super().__exit__(*exception)

    def note(self, what, detail=None):
        self.notes.append(Note(what, "/".join(self.scopes), *self.place, detail))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "not implemented for 'Half'" not in str(error):
                raise
            wide = tree_map(_converting(torch.half, torch.float), args)
            result = tree_map(_converting(torch.float, torch.half), func(*wide, **(kwargs or {})))
        self.note(func.overloadpacket.__name__, getattr(result, "dtype", None))
        return result


def _converting(old, new):
    def convert(value):
        if isinstance(value, torch.Tensor) and value.dtype == old:
            return value.to(new)
        return new if value is old else value

    return convert


class Block:
    @staticmethod
    def start(user_id=None, ipu_id=None):
        if Trace.current:
            Trace.current.place = Trace.current.strategy._place(user_id, ipu_id)


class NameScope:
    def __init__(self, name):
        self._name = name

    def __enter__(self):
        Trace.current.scopes.append(self._name)

    def __exit__(self, type, value, traceback):
        Trace.current.scopes.pop()


def identity_loss(x, reduction):
    Trace.current.note("identity_loss")
    Trace.current.loss = {"none": x, "sum": x.sum(), "mean": x.mean()}[reduction]
    return Trace.current.loss


def recomputationCheckpoint(*tensors):
    assert all(isinstance(tensor, torch.Tensor) for tensor in tensors)
    Trace.current.note("checkpoint")
    return tensors[0] if len(tensors) == 1 else tensors


def serializedMatMul(lhs, rhs, mode, factor=0, keep_precision=False):
    assert isinstance(mode, ENUMS["MatMulSerializationMode"]) and isinstance(keep_precision, bool)
    Trace.current.note("serialized", (mode.value, factor))
    return torch.matmul(lhs, rhs)


def set_available_memory(tensor, available_memory_proportion):
    assert isinstance(tensor, torch.Tensor)
    Trace.current.note("available_memory", available_memory_proportion)
    return tensor
