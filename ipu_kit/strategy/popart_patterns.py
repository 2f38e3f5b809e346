"""The graph-rewriting patterns that PopART 3.4 registers (willow/src/patterns), by name."""

from __future__ import annotations

from ipu_kit.errors import near_matches
from ipu_kit.strategy.validation import errors_at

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
    known = MANDATORY_PATTERNS | OPTIONAL_PATTERNS
    errors = {}
    for name, enabled in patterns.items():
        if name not in known:
            errors[name] = f"PopART has no such pattern.{near_matches(name, known)}"
        elif name in MANDATORY_PATTERNS and not enabled:
            errors[name] = "PopART needs this pattern, so it cannot be disabled"
    if errors:
        raise errors_at(errors)
    return patterns
