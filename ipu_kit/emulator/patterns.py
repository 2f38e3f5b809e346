"""The switches of PopART's graph rewrites. They keep a graph's meaning, so the emulator only checks them."""

from __future__ import annotations

from typing import Any

from ipu_kit import spec
from ipu_kit.emulator.bindings import bind_constructor, bound, convert
from ipu_kit.emulator.enums import PatternsLevel
from ipu_kit.emulator.exceptions import popart_exception

_MANDATORY = frozenset(
    """AbsGradOp AllReduceToIdentity Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsGradOp
    ConvTranspose CosGradOp CoshOp DivArg0GradOp DivArg1GradOp ExpGradOp Expm1GradOp FmodArg0GradOp
    Log1pGradOp LogGradOp LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp PowArg0GradOp
    PowArg1GradOp RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp ScanToLoop SinGradOp
    SqrtGradOp SubtractArg1GradOp ZerosLikeOpPattern""".split()  # noqa: SIM905
)
_DEFAULT = _MANDATORY.union(
    """ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InPlace InitAccumulate
    LambSerialisedWeight NegativeOneScale NlllWithSoftmaxGradDirect OpToIdentity PackedDataBlock PadSum
    PostNRepl PreUniRepl RemoveUnnecessaryLossGradCast SoftmaxGradDirect SplitGradOpToConcat SplitOp SumToAdd
    TransposeToIdentityOrReshapePattern UpsampleToResize""".split()  # noqa: SIM905
)
_ALL = _DEFAULT | {"LSTMOp", "Slice2SliceSubsample", "SplitGather", "TiedGather", "TiedGatherAccumulate"}
# These two are switches and not rewrites, so `isPatternEnabled` and `excludePatterns` do not know them.
_IN_PLACE = {"InPlace", "UpdateInplacePrioritiesForIpu"}
_LEVELS = {
    PatternsLevel.NoPatterns: frozenset(),
    PatternsLevel.Minimal: _MANDATORY,
    PatternsLevel.Default: _DEFAULT,
    PatternsLevel.All: _ALL,
}


@bound("Patterns")
class Patterns:
    __slots__ = ("_enabled", "_runtime_asserts")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = bind_constructor("Patterns", args, kwargs)
        names = arguments.get("patterns", _LEVELS[arguments.get("level", PatternsLevel.Default)])
        self._enabled = {name if name in _IN_PLACE else known_pattern(name) for name in names}
        self._runtime_asserts = True

    def isPatternEnabled(self, name: str, /) -> bool:
        return known_pattern(name) in self._enabled

    def enablePattern(self, name: str, enabled: bool, /) -> Patterns:
        self._switch(name if name in _IN_PLACE else known_pattern(name), enabled)
        return self

    def enableRuntimeAsserts(self, enabled: bool, /) -> Patterns:
        self._runtime_asserts = convert(enabled, "bool")
        return self

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))

    def _switch(self, name: str, enabled: bool) -> None:
        if convert(enabled, "bool"):
            self._enabled.add(name)
        elif name in _MANDATORY:
            raise popart_exception(f"PopART needs the pattern '{name}', so it cannot be switched off.")
        else:
            self._enabled.discard(name)


def known_pattern(name: str) -> str:
    if convert(name, "std::string") not in _ALL - _IN_PLACE:
        raise popart_exception(f"There is no pattern '{name}'. Choose from {sorted(_ALL - _IN_PLACE)}.")
    return name


def _switch_property(name: str) -> property:
    return property(lambda self: name in self._enabled, lambda self, enabled: self._switch(name, enabled))


for _attribute in spec.popart_api()["classes"]["Patterns"]["properties"]:
    setattr(Patterns, _attribute, _switch_property(_attribute.replace("SoftMax", "Softmax")))


def disabled_patterns(patterns: Patterns) -> frozenset[str]:
    """The patterns that are off. Raises if PopART would insist on one of them."""
    missing = _MANDATORY - patterns._enabled
    if missing and patterns._runtime_asserts:
        raise popart_exception(
            f"PopART needs the pattern '{min(missing)}'. Enable it, or call enableRuntimeAsserts(False)."
        )
    return _ALL - patterns._enabled
