"""The graph-rewriting patterns that PopART 3.4 registers (willow/src/patterns), by name."""

from __future__ import annotations

from ipu_kit.config.validation import check_entries
from ipu_kit.errors import near_matches

MANDATORY_PATTERNS = frozenset(
    """
    AbsGradOp AllReduceToIdentity Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsGradOp
    ConvTranspose CosGradOp CoshOp DivArg0GradOp DivArg1GradOp ExpGradOp Expm1GradOp FmodArg0GradOp
    Log1pGradOp LogGradOp LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp PowArg0GradOp
    PowArg1GradOp RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp ScanToLoop SinGradOp
    SqrtGradOp SubtractArg1GradOp ZerosLikeOpPattern
    """.split()  # noqa: SIM905
)
OPTIONAL_PATTERNS = frozenset(
    """
    ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InPlace InitAccumulate LSTMOp
    LambSerialisedWeight NegativeOneScale NlllWithSoftmaxGradDirect OpToIdentity PackedDataBlock PadSum
    PostNRepl PreUniRepl RemoveUnnecessaryLossGradCast Slice2SliceSubsample SoftmaxGradDirect SplitGather
    SplitGradOpToConcat SplitOp SumToAdd TiedGather TiedGatherAccumulate TransposeToIdentityOrReshapePattern
    UpdateInplacePrioritiesForIpu UpsampleToResize
    """.split()  # noqa: SIM905
)


def check_patterns(patterns: dict[str, bool]) -> dict[str, bool]:
    return check_entries(patterns.items(), _checked_switch)


def _checked_switch(name: str, enabled: bool) -> bool:
    known = MANDATORY_PATTERNS | OPTIONAL_PATTERNS
    if name not in known:
        raise ValueError(f"PopART has no such pattern.{near_matches(name, known)}")
    if name in MANDATORY_PATTERNS and not enabled:
        raise ValueError("PopART needs this pattern, so it cannot be disabled")
    return enabled
