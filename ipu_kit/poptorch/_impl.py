"""The trace that is under way: where its blocks are, and which losses lie behind each tensor.

PopTorch finds both in its graph. Here they are followed through the torch functions that the model calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ipu_kit.capture.sites import source_line
from ipu_kit.capture.tensors import map_tensors, tensors_in
from ipu_kit.capture.trace.call import words
from ipu_kit.capture.trace.writes import writes_first_argument
from ipu_kit.poptorch.poptorch_core import Error, NotEmulatedError
from ipu_kit.poptorch.stages import ExecutionStrategy, ShardedExecution
from ipu_kit.strategy import NameScopeHelper
from ipu_kit.strategy.scope_recorder import ACTIVE_RECORDER

_LOSSES = words(
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy cross_entropy_loss "
    "ctc_loss hinge_embedding_loss kl_div l1_loss margin_ranking_loss mse_loss multilabel_soft_margin_loss nll_loss "
    "poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss"
)
_CONVOLUTIONS = words("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
# Their results are on the IPU, whatever they are given. Other factories make tensors on the CPU.
_ON_IPU = words(
    "arange empty full full_like linspace logspace normal ones rand randint randn randperm range tensor to zeros "
    "zeros_like"
)
_ACROSS_DEVICES = words("__getitem__ __setitem__ copy_ expand_as reshape_as to type_as view_as")

TRACE: ContextVar[Trace | None] = ContextVar("ipu_kit_poptorch_trace", default=None)


def isRunningOnIpu() -> bool:
    return TRACE.get() is not None


isDispatchTracing = isRunningOnIpu


@contextmanager
def scope(name: str = "", **settings: Any) -> Iterator[None]:
    """A scope of the trace's own capture, even where the model has put another recorder in its place."""
    trace = TRACE.get()
    with ExitStack() as stack:
        token = ACTIVE_RECORDER.set(trace.recorder if trace else None)
        try:
            stack.enter_context(NameScopeHelper(name, **settings))
        finally:
            ACTIVE_RECORDER.reset(token)
        yield


def createPoptorchError(msg: str) -> Error:
    return Error(msg)


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Programs call this pair around a save. Here a model that is being trained can be saved as it is."""


rewrapModelIfNecessary = unwrapModelIfNecessary


def _widened(tensor: Tensor) -> Tensor:
    """The negation keeps a half weight in fp16 on the device, though all that reads it is fp32."""
    return tensor.neg().float().neg() if tensor.dtype == torch.half else tensor


class Trace:
    def __init__(self, execution: ExecutionStrategy, training: bool) -> None:
        self.training, self.recorder = training, ACTIVE_RECORDER.get()
        self.ipus: list[int] = [0]  # of each block, after the one where a model starts
        self.convolutions: int | None = None  # in the MultiConv that is open
        self.hook_names: dict[int, str] = {}  # A BeginBlock keeps the name of its first call.
        self.overlapped: dict[str, list[Tensor]] = {"input": [], "output": []}
        self.cpu_operands: dict[str, None] = {}  # the calls that mix the two devices
        self._on_ipu = WeakIdKeyDictionary()
        self._execution = execution
        self._stages: dict[str, int] = {}
        self._unnamed_blocks = 0
        self._is_in_block = True
        self._made_in_branch: WeakIdKeyDictionary | None = None
        self._totals: list[Tensor] = []  # of each loss
        self._surplus: set[int | str] = set()  # the losses that feed another
        # For each tensor: the numbers of the losses behind it, and the lines of operators outside any block.
        self._behind = WeakIdKeyDictionary()

    def restart_block_names(self) -> None:
        self._unnamed_blocks = 0

    def next_block_name(self) -> str:
        self._unnamed_blocks += 1
        return str(self._unnamed_blocks - 1)

    def begin_block(self, name: str | None, ipu_id: int | None) -> None:
        stage, ipu = self._execution._place(name or self.next_block_name(), ipu_id, self._stages)
        self.ipus.append(ipu)
        self._is_in_block = True
        # A cut lasts beyond its scope.
        with scope(ipu=ipu, stage=None if isinstance(self._execution, ShardedExecution) else stage):
            pass

    def end_block(self) -> None:
        self._is_in_block = False

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Both branches run, so a write to a tensor from outside would not depend on the condition."""
        outer, self._made_in_branch = self._made_in_branch, WeakIdKeyDictionary()
        yield
        if outer is not None:
            outer.update(self._made_in_branch)
        self._made_in_branch = outer

    def on_call(self, name: str, args: Any, kwargs: Any, result: Any, varies: Callable[..., bool]) -> Any:
        """The capture's listener."""
        operands = list(tensors_in((args, kwargs)))
        if name in _CONVOLUTIONS or name == "linear":
            if self.convolutions is not None:
                self.convolutions += name != "linear"
            if {tensor.dtype for tensor in operands} == {torch.half, torch.float}:
                # PopTorch casts the weights to the input's type.
                cast = Tensor.half if operands[0].dtype == torch.half else _widened
                args, kwargs = map_tensors(cast, (tuple(args), kwargs))
                result = getattr(torch.nn.functional, name)(*args, **kwargs)
        made = operands[:1] if name == "__setitem__" else list(tensors_in(result))
        if self._made_in_branch is not None:
            self._check_writes(name, operands, made, self._made_in_branch)
        self._follow_devices(name, operands, kwargs, made, varies)
        behind = self._behind_all(operands)
        if not self._is_in_block and varies(made) and not any(x is y for x in made for y in operands):
            behind |= {source_line() or name}
        for tensor in made if behind else ():
            self._behind[tensor] = behind
        if name in _LOSSES:
            self.mark_loss(result)
        return result

    def note_on_ipu(self, tensors: Iterable[Tensor]) -> None:
        self._on_ipu.update(dict.fromkeys(tensors, True))

    def _follow_devices(
        self, name: str, operands: list[Tensor], kwargs: Any, made: list[Tensor], varies: Callable[..., bool]
    ) -> None:
        on_cpu = [tensor for tensor in operands if tensor not in self._on_ipu and not varies([tensor])]
        if on_cpu and len(on_cpu) < len(operands) and name not in _ACROSS_DEVICES:
            self.cpu_operands[f"{source_line()}: {name}() is given a tensor that stays on the CPU."] = None
        if len(on_cpu) < len(operands) or name in _ON_IPU or kwargs.get("device") is not None:
            self.note_on_ipu(made)

    def mark_loss(self, loss: Tensor) -> None:
        behind = self._behind_all([loss])
        self._surplus |= behind
        if self.training:
            total = loss.sum()
            self._behind[loss] = self._behind[total] = behind | {len(self._totals)}
            self._totals.append(total)

    def final_loss(self) -> Tensor:
        final = [total for number, total in enumerate(self._totals) if number not in self._surplus]
        if not final:
            raise Error("The model has no loss. In forward, call a torch loss or poptorch.identity_loss.")
        if len(final) > 1:
            raise Error(
                f"The model has {len(final)} independent losses. Pass their sum to poptorch.identity_loss."
            )
        return final[0]

    def check_blocks(self, results: Iterable[Tensor]) -> None:
        lines = sorted(each for each in self._behind_all(results) if isinstance(each, str))
        if lines:
            raise Error(
                f"{lines[0]}: this operator follows the end of a Block, and is in none. Put it in one."
            )

    @staticmethod
    def _check_writes(
        name: str, operands: list[Tensor], made: list[Tensor], own: WeakIdKeyDictionary
    ) -> None:
        if name == "__setitem__" or writes_first_argument(name):
            if (operands[0] if operands[0]._base is None else operands[0]._base) not in own:
                raise NotEmulatedError(
                    "A write from a branch of poptorch.cond to a tensor outside it", "Return it."
                )
        else:
            own.update({tensor: True for tensor in made if all(tensor is not each for each in operands)})

    def _behind_all(self, tensors: Iterable[Tensor]) -> frozenset[int | str]:
        return frozenset().union(*(self._behind.get(tensor, ()) for tensor in tensors))
