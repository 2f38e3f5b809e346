"""Operator traits: the groups from which the passes and the plan build their sets, so that each fact has one home.

The names are PopART's, without their domain. What PopART accepts of each operator is in `spec`.
"""

from __future__ import annotations


def _group(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each element of the result depends on the same element of the first input.
UNARY = _group("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Clip Cos Cosh Detach Dropout Elu Erf Exp Expm1 Floor
    Gelu GeluErf HardSigmoid Identity IsInf IsNaN LeakyRelu Log Log1p NearbyInt Neg Not Reciprocal Relu Round Scale
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""")
COMPARISONS = _group("Equal Greater Less")
# Elementwise on several inputs, whose shapes broadcast.
BROADCASTING = COMPARISONS | _group("""
    Add And Atan2 BitwiseAnd BitwiseOr BitwiseXnor BitwiseXor Div Fmod Max Mean Min Mod Mul Or Pow Remainder
    ScaledAdd Sub Sum Where
""")
ELEMENTWISE = UNARY | BROADCASTING

# The same elements in the same order.
RESHAPES = _group("Flatten Reshape Squeeze Unsqueeze")
# Their results hold every value of their first input and no other, and share its memory.
VIEWS = RESHAPES | _group("Detach Expand Identity Transpose")
# They select, repeat or join elements. Their results share memory only if PopART finds that safe.
MAYBE_VIEWS = _group("Concat DepthToSpace Pad Reverse Slice SpaceToDepth Split Subsample Tile")

REDUCTIONS = _group("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMedian ReduceMin ReduceProd ReduceSum
    ReduceSumSquare
""")
ARG_REDUCTIONS = _group("ArgMax ArgMin")
# They return values and their positions.
SORTS = _group("Sort TopK")
SOFTMAXES = _group("LogSoftmax Softmax")
NORMS = _group("BatchNormalization GroupNormalization InstanceNormalization")
POOLS = _group("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
LOSSES = _group("Ctc IdentityLoss L1 Nll")

MATMULS = _group("Gemm MatMul")
CONVOLUTIONS = _group("Conv ConvTranspose")
# Each with its number of gates.
RECURRENT = {"GRU": 3, "LSTM": 4, "RNN": 1}
PRODUCTS = MATMULS | CONVOLUTIONS | frozenset(RECURRENT)

GATHERS = _group("DynamicSlice Gather GroupedGather")
SCATTERS = _group("DynamicAdd DynamicUpdate DynamicZero Scatter ScatterElements ScatterReduce")
RANDOM = _group("Dropout RandomNormal RandomNormalLike RandomUniform RandomUniformLike ShapedDropout")
# They matter although nothing reads their outputs.
SIDE_EFFECTS = _group("Abort CopyVarUpdate")
# No pass knows more of these than their types.
OPAQUE = _group("""
    AllReduce Bucketize CumSum IncrementMod Init LRN Nop PrintTensor ReplicatedAllReduce SequenceSlice TensorRemap
""")

CLASSIFIED = frozenset().union(
    *(ELEMENTWISE, VIEWS, MAYBE_VIEWS, REDUCTIONS, ARG_REDUCTIONS, SORTS, SOFTMAXES, NORMS, POOLS, LOSSES),
    *(PRODUCTS, GATHERS, SCATTERS, RANDOM, SIDE_EFFECTS, OPAQUE),
)

# Their planners read `available_memory_proportion`. Those of GRU and RNN take no such option.
PLANNED = (PRODUCTS - {"GRU", "RNN"}) | SORTS | _group("Gather Scatter ScatterElements ScatterReduce")

# What the gradient reads. That of any other operator reads the inputs.
# No floats. Dropout's draws its mask again from the seed. ScatterReduce's is left out, since its maximum needs them.
GRADIENT_READS_NO_FLOATS = (VIEWS | MAYBE_VIEWS | GATHERS | SORTS | (SCATTERS - {"ScatterReduce"})) | _group("""
    Add Cast Dropout IdentityLoss Mean Neg Nop ReduceMean ReduceSum Resize Scale ScaledAdd ShapedDropout Sub Sum
    Upsample Where
""")
GRADIENT_READS_OTHER_FACTOR = MATMULS | CONVOLUTIONS | {"Mul"}
# That of LogSoftmax reads the input instead, which has the same size.
GRADIENT_READS_OUTPUT = SOFTMAXES | _group("Clip Exp Expm1 LeakyRelu Relu Sigmoid Sqrt Tanh")
GRADIENT_READS_BOTH = POOLS.union(RECURRENT) | _group("""
    Max Min ReduceL2 ReduceLogSumExp ReduceMax ReduceMin
""")
