"""One-node models that cover the ai.onnx operators of the emulator's engine."""

from dataclasses import dataclass

import numpy as np
from support.engine import make_model, node, normal


class Fixed:
    """An input that goes into a Constant node."""

    def __init__(self, value, dtype=np.int64):
        self.value = np.asarray(value, dtype)


@dataclass
class Case:
    op: str
    operands: tuple
    attributes: dict
    opset: int = 11
    outputs: int = 1
    gradient: bool = True

    def __str__(self):
        return f"{self.op}-{self.opset}"

    @property
    def inputs(self):
        return {f"x{i}": each for i, each in enumerate(self.operands) if isinstance(each, np.ndarray)}

    @property
    def output_names(self):
        return [f"y{index}" for index in range(self.outputs)]

    def model(self, weights=(), tail=(), constants=None):
        names = " ".join("-" if each is None else f"x{i}" for i, each in enumerate(self.operands))
        fixed = {f"x{i}": each.value for i, each in enumerate(self.operands) if isinstance(each, Fixed)}
        return make_model(
            [node(self.op, names, " ".join(self.output_names), **self.attributes), *tail],
            {name: value for name, value in self.inputs.items() if name not in weights},
            {name: self.inputs[name] for name in weights},
            {**fixed, **(constants or {})},
            self.opset,
        )


def case(op, *operands, opset=11, outputs=1, gradient=True, **attributes):
    return Case(op, operands, attributes, opset, outputs, gradient)


def spread(*shape):
    """Distinct values in (-2, 2), far enough from each other and from 0 that no small step crosses a kink."""
    size = int(np.prod(shape))
    order = np.random.default_rng(size).permutation(size)
    return ((order - size // 2 + 0.37) * 3.7 / size).astype(np.float32).reshape(shape)


def integers(high, *shape, low=0):
    return np.asarray(np.random.default_rng(high).integers(low, high, shape), np.int32)


def floats(*values):
    return Fixed(values, np.float32)


X, ROW, IMAGE = spread(2, 3, 4), spread(4) * 0.83, spread(2, 4, 5, 6)
POSITIVE, UNIT, FLAGS = np.abs(X) + 0.5, X / 2.5, X > 0
SEQUENCE, STATE = normal(4, 2, 3), normal(1, 2, 5)
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


def recurrent(gates):
    return SEQUENCE, normal(1, 5 * gates, 3) / 2, normal(1, 5 * gates, 5) / 2, normal(1, 10 * gates)


CASES = [
    *(case(op, X) for op in ["Abs", "Asinh", "Atan", "Cos", "Cosh", "Elu", "Erf", "Exp", "Identity"]),
    *(case(op, X) for op in ["LeakyRelu", "Neg", "Relu", "Selu", "Sigmoid", "Sin", "Sinh", "Softplus"]),
    *(case(op, X) for op in ["Softsign", "Tanh", "ThresholdedRelu", "Ceil", "Floor", "Round", "Sign"]),
    *(case(op, UNIT) for op in ["Acos", "Asin", "Atanh", "Tan"]),
    *(case(op, POSITIVE) for op in ["Log", "Reciprocal", "Sqrt"]),
    *(case(op, np.float32([1, np.inf, np.nan])) for op in ["IsInf", "IsNaN"]),
    case("Acosh", POSITIVE + 1),
    case("HardSigmoid", X, alpha=0.4, beta=0.3),
    case("Shrink", X, bias=0.25, lambd=0.6),
    case("Clip", X, min=-1.0, max=0.6, opset=10),
    case("Clip", X, None, Fixed(0.6, np.float32)),
    case("Cast", X * 3, to=6),
    case("Cast", FLAGS, to=1),
    case("Dropout", X, ratio=0.5, gradient=False),
    *(case(op, X, axis=axis) for op in ["Softmax", "LogSoftmax"] for axis in [0, 1, -1]),
    *(case(op, ROW, POSITIVE) for op in ["Add", "Sub", "Mul", "Div"]),
    *(case(op, X, ROW) for op in ["Equal", "Greater", "Less", "Max", "Min", "Sum"]),
    *(case(op, FLAGS, ROW > 0) for op in ["And", "Or"]),
    *(case(op, integers(9, 3, 4, low=-9), np.int32([2, -3, 4, -5])) for op in ["Div", "Mod", "Mul"]),
    case("Mod", X * 3, POSITIVE, fmod=1, gradient=False),
    case("Mean", X, POSITIVE, UNIT),
    case("Not", FLAGS),
    case("Pow", POSITIVE, ROW),
    case("PRelu", X, ROW, gradient=False),
    case("Where", ROW > 0, X, normal(3, 1)),
    *(case(f"Reduce{name}", X, axes=[0, -1], keepdims=0) for name in REDUCTIONS),
    *(case(f"Reduce{name}", X, opset=6) for name in ["Max", "Mean"]),
    case("ReduceLogSum", POSITIVE, axes=[1]),
    case("ReduceSum", integers(9, 3, 4), axes=[1]),
    case("ArgMax", X, axis=1),
    case("ArgMin", X, axis=-1, keepdims=0),
    case("TopK", X, k=2, axis=1, opset=9, outputs=2),
    case("TopK", X, Fixed([3]), largest=0, outputs=2),
    case("CumSum", X, Fixed(1, np.int32)),
    case("CumSum", X, Fixed(-1, np.int32), exclusive=1, reverse=1),
    case("Reshape", X, Fixed([0, -1, 2])),
    case("Flatten", X, axis=2),
    case("Squeeze", normal(1, 3, 1)),
    case("Squeeze", normal(1, 3, 1), axes=[-1]),
    case("Unsqueeze", X, axes=[-1, 1]),
    case("Transpose", X),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Expand", normal(3, 1), Fixed([2, 1, 4])),
    case("Tile", X, Fixed([2, 1, 3])),
    case("Concat", X, normal(2, 1, 4), axis=-2),
    case("Split", X, axis=2, split=[1, 3], outputs=2),
    case("Split", X, outputs=2),
    case("Slice", X, starts=[1, -3], ends=[99, -1], axes=[0, 2], opset=9),
    case("Slice", X, Fixed([-1, 0]), Fixed([-99, 4]), Fixed([1, -1]), Fixed([-1, 3])),
    case("Pad", X, pads=[0, 1, 2, 1, 0, -1], value=1.5, opset=10),
    *(case("Pad", X, Fixed([0, 1, 2, 0, 2, 1]), mode=mode, gradient=False) for mode in ["edge", "reflect"]),
    *(case("DepthToSpace", normal(2, 8, 2, 3), blocksize=2, mode=mode) for mode in ["DCR", "CRD"]),
    case("SpaceToDepth", normal(2, 3, 4, 6), blocksize=2),
    case("Gather", X, integers(2, 2, 3)),
    case("Gather", X, integers(3, 2, 2), axis=1),
    case("Gather", X, Fixed(2), axis=-1),
    case("ScatterElements", X[0], np.int32([[2, 0], [1, 3]]), normal(2, 2), axis=1),
    case("Scatter", X[0], np.int32([[2, 0, 1, 1]]), normal(1, 4), opset=10),
    case("OneHot", Fixed([[1, 0], [3, 2]]), Fixed(4), np.float32([-1, 2]), axis=1),
    case("MatMul", X, normal(4, 5)),
    case("MatMul", normal(3, 1, 5, 3), X),
    case("MatMul", X, ROW),
    case("MatMul", ROW, normal(2, 4, 3)),
    case("Gemm", normal(3, 4), normal(5, 4), normal(5), transB=1),
    case("Gemm", normal(4, 3), normal(4, 5), normal(3, 1), transA=1, alpha=0.5, beta=2.0),
    case("Gemm", normal(3, 4), normal(4, 5)),
    case("Conv", X, normal(5, 3, 2), normal(5), pads=[2, 0]),
    case(
        "Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, strides=[2, 1], dilations=[1, 2], pads=[1] * 4
    ),
    case("Conv", IMAGE[:, :1].copy(), normal(3, 1, 3, 3)),
    case("Conv", IMAGE, normal(8, 4, 1, 1), normal(8), strides=[2, 3], pads=[1, 0, 1, 2]),
    case("Conv", IMAGE, normal(8, 2, 1, 1), strides=[2, 2], group=2, pads=[1] * 4),
    case("Conv", normal(1, 2, 3, 4, 3), normal(2, 2, 2, 2, 2)),
    *(case("Conv", IMAGE, normal(2, 4, 2, 3), auto_pad=pad) for pad in ["SAME_UPPER", "SAME_LOWER", "VALID"]),
    case("ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), group=2, strides=[2, 2], pads=[1, 0, 0, 1]),
    case("ConvTranspose", X, normal(3, 2, 3), strides=[3], output_padding=[1]),
    *(case(op, IMAGE) for op in ["GlobalAveragePool", "GlobalMaxPool"]),
    *(
        case(op, IMAGE, kernel_shape=[3, 2], strides=[2, 2], **attributes)
        for op in ["AveragePool", "MaxPool"]
        for attributes in [
            {"pads": [1] * 4},
            {"pads": [2, 1, 0, 0], "ceil_mode": 1},
            {"auto_pad": "SAME_LOWER"},
        ]
    ),
    case("BatchNormalization", IMAGE, ROW, ROW + 1, ROW * 2, abs(ROW), gradient=False),
    case("InstanceNormalization", IMAGE, ROW, ROW + 1, epsilon=0.01),
    case("LRN", IMAGE, size=3, alpha=0.5),
    case("Resize", IMAGE, floats(1, 1, 2, 3), opset=10),
    case("Upsample", IMAGE, floats(1, 1, 2, 2), opset=9),
    *(
        case(
            "Resize", IMAGE, floats(), floats(1, 1, 2, 0.5), gradient=mode == "cubic", mode=mode, **attributes
        )
        for mode in ["nearest", "linear", "cubic"]
        for attributes in [{}, {"coordinate_transformation_mode": "align_corners", "nearest_mode": "floor"}]
    ),
    case("Resize", IMAGE, floats(), floats(), Fixed([2, 4, 10, 12])),
    case("RNN", *recurrent(1), None, STATE, hidden_size=5, outputs=2),
    case("GRU", *recurrent(3), None, STATE, hidden_size=5, outputs=2),
    case("GRU", *recurrent(3), hidden_size=5, linear_before_reset=1, outputs=2),
    case("LSTM", *recurrent(4), None, STATE, STATE * 2, hidden_size=5, outputs=3),
    case("LSTM", *recurrent(4)[:3], None, np.int32([2, 4]), hidden_size=5),
]
