"""PopART's optimizer classes: values and their checks. `updates` holds the equations."""

from __future__ import annotations

import struct
from typing import Any, ClassVar, Mapping, Sequence, Tuple

from ipu_kit.emulator.bindings import bound, convert
from ipu_kit.emulator.enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from ipu_kit.emulator.exceptions import popart_exception, popart_runtime_error

Pairs = Mapping[str, Tuple[float, bool]]

_POSITIVE = ("eps", "velocityScaling")
_FLOAT32 = struct.Struct("f")


def _single(value: float) -> float:
    """The value as PopART's `float` holds it."""
    return _FLOAT32.unpack(_FLOAT32.pack(value))[0] if abs(value) < 3.4e38 else value


@bound("OptimizerValue")
class OptimizerValue:
    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._pair = (convert(val, "float"), convert(isConst, "bool"))

    def val(self) -> float:
        return self._pair[0]

    def isConst(self) -> bool:
        return self._pair[1]


@bound("OptimizerValueMap")
class OptimizerValueMap:
    def __init__(self, default: OptimizerValue) -> None:
        self._default = default

    def getDefault(self) -> OptimizerValue:
        return self._default


@bound("ClipNormSettings")
class ClipNormSettings:
    def __init__(self, weightIds: list[str], maxNorm: float) -> None:
        self.weightIds: list[str] = convert(weightIds, "std::vector<TensorId>")
        self.maxNorm: float = convert(maxNorm, "float")
        self._all_weights = False

    @staticmethod
    def clipWeights(weights: list[str], max_norm: float, /) -> ClipNormSettings:
        return ClipNormSettings(weights, max_norm)

    @staticmethod
    def clipAllWeights(max_norm: float, /) -> ClipNormSettings:
        settings = ClipNormSettings([], max_norm)
        settings._all_weights = True
        return settings


class Hyperparameters:
    """The values that apply to one weight, under the names that `insertSpecific` takes."""

    __slots__ = ("constants", "pairs", "values")

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.values = {name: value for name, (value, _) in pairs.items()}
        self.constants = {name: _single(value) for name, (value, const) in pairs.items() if const}
        for name, value in self.values.items():
            if value < 0 or (value == 0 and name in _POSITIVE):
                bound = "above 0" if name in _POSITIVE else "0 or more"
                raise popart_exception(f"An optimizer's {name} must be {bound}, not {value}.")
        if self.constants.get("learningRate") == 0:
            raise popart_exception("A constant learning rate of 0 would never change a weight.")
        if self.values.get("nesterov") and self.values["dampening"]:
            raise popart_exception("Nesterov momentum needs a dampening of 0.")

    @property
    def has_momentum(self) -> bool:
        return self.constants.get("momentum") != 0


def _read_pairs(given: dict[str, Any], names: Mapping[str, str]) -> dict[str, tuple[float, bool]]:
    if not isinstance(given, dict):
        raise TypeError(f"expected a dict of (value, isConst) pairs, got {given!r}")
    pairs = {}
    for key, pair in given.items():
        if key not in names:
            raise popart_exception(
                f"'{key}' is not a value of this optimizer. Choose from {', '.join(names)}."
            )
        if not isinstance(pair, tuple):
            raise popart_exception(f"'{key}' must be a tuple (value, isConst), not {pair!r}.")
        if len(pair) != 2 or not hasattr(pair[0], "__float__") or not hasattr(pair[1], "__bool__"):
            raise RuntimeError(f"'{key}' must pair a number with a bool, not {pair!r}.")
        pairs[names[key]] = (float(pair[0]), bool(pair[1]))
    return pairs


def _value_map(name: str) -> Any:
    return lambda self: OptimizerValueMap(OptimizerValue(*self._default.pairs[name]))


@bound("Optimizer")
class Optimizer:
    _UNSET: ClassVar[dict[str, float]]
    _KEYS: ClassVar[dict[str, str]]

    def __init_subclass__(cls) -> None:
        keys = {f"default{name[0].upper()}{name[1:]}": name for name in cls._UNSET if name != "nesterov"}
        unprefixed = {"lossScaling", *cls._UNSET} - {*keys.values()}
        cls._KEYS = {**keys, **{name: name for name in unprefixed}}

    def __init__(
        self, values: dict[str, Any], clipping: Sequence[ClipNormSettings], **structure: Any
    ) -> None:
        pairs = {name: (value, True) for name, value in self._UNSET.items()}
        pairs.update(_read_pairs(values, self._KEYS))
        self._loss_scale, self._loss_scale_is_const = pairs.pop("lossScaling", (1.0, True))
        if not abs(self._loss_scale) > 0:
            raise popart_exception(f"Loss scaling cannot be {self._loss_scale}.")
        if not all(isinstance(group, ClipNormSettings) for group in clipping):
            raise TypeError("clip_norm_settings must be a list of ClipNormSettings")
        self._default = Hyperparameters(pairs)
        self._specific: dict[str, Hyperparameters] = {}
        # Each group is the weights to clip together, or None for all of them, and their largest norm.
        self._clipping = [
            (None if group._all_weights else group.weightIds[:], group.maxNorm) for group in clipping
        ]
        self._structure = structure

    def _insert_specific(self, weight: str, values: dict[str, Any], /) -> None:
        if weight in self._specific:
            raise popart_exception(f"'{weight}' already has its own optimizer values.")
        pairs = _read_pairs(values, {name: name for name in self._UNSET})
        self._specific[weight] = Hyperparameters({**self._default.pairs, **pairs})

    def getLossScalingVal(self) -> float:
        return _single(self._loss_scale)

    def _of(self, weight: str) -> Hyperparameters:
        return self._specific.get(weight, self._default)


def _typed(value: Any, enum: Any) -> Any:
    if not isinstance(value, enum):
        raise TypeError(f"expected {enum.__name__}, got {value!r}")
    return value


@bound("SGD")
class SGD(Optimizer):
    _UNSET = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "nesterov": 0.0,
    }

    def __init__(
        self,
        pyd: dict[str, Any],
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        super().__init__(
            pyd,
            clip_norm_settings,
            family="SGD",
            mode=_typed(accumulatorAndMomentum, SGDAccumulatorAndMomentum),
            accum_type=_typed(accumType, DataType),
            accl1_type=_typed(accl1Type, DataType),
        )

    insertSpecific = Optimizer._insert_specific
    learningRates = _value_map("learningRate")
    weightDecays = _value_map("weightDecay")
    momentums = _value_map("momentum")
    dampenings = _value_map("dampening")
    velocityScalings = _value_map("velocityScaling")
    nesterov = _value_map("nesterov")


@bound("ConstSGD")
class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": learning_rate,
            "defaultWeightDecay": weight_decay,
            "lossScaling": loss_scaling,
        }
        super().__init__(
            {key: (convert(value, "double"), True) for key, value in values.items()}, clip_norm_settings
        )


@bound("Adam")
class Adam(Optimizer):
    _UNSET = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
    }

    def __init__(
        self,
        values: dict[str, Any],
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        super().__init__(
            values,
            clip_norm_settings,
            family="Adam",
            mode=_typed(mode, AdamMode),
            weight_decay_mode=_typed(weight_decay_mode, WeightDecayMode),
            accum_type=_typed(accum_type, DataType),
            accl1_type=_typed(accl1_type, DataType),
            accl2_type=_typed(accl2_type, DataType),
            scaled_optimizer_state=bool(scaled_optimizer_state),
        )

    insertSpecific = Optimizer._insert_specific
    learningRates = _value_map("learningRate")
    weightDecays = _value_map("weightDecay")
    beta1s = _value_map("beta1")
    beta2s = beta1s  # as PopART binds it
    epss = _value_map("eps")
    maxWeightNorms = _value_map("maxWeightNorm")


@bound("Adaptive")
class Adaptive(Optimizer):
    _UNSET = {"learningRate": 0.01, "weightDecay": 0.0, "alpha": 0.99, "momentum": 0.0, "eps": 1e-6}

    def __init__(
        self,
        values: dict[str, Any],
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "adaptive",
    ) -> None:
        _typed(accl2_type, DataType)  # PopART gives the second state the first one's type.
        if rmsprop_tf_variant and mode not in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            raise popart_exception("rmsprop_tf_variant needs the mode RMSProp or CenteredRMSProp.")
        super().__init__(
            values,
            (),
            family="Adaptive",
            mode=_typed(mode, AdaptiveMode),
            weight_decay_mode=_typed(weight_decay_mode, WeightDecayMode),
            accum_type=_typed(accum_type, DataType),
            accl1_type=_typed(accl1_type, DataType),
            accl3_type=_typed(accl3_type, DataType),
            rmsprop_tf_variant=bool(rmsprop_tf_variant),
        )

    insertSpecific = Optimizer._insert_specific
    learningRates = _value_map("learningRate")
    weightDecays = _value_map("weightDecay")
    alphas = _value_map("alpha")
    momentums = _value_map("momentum")
    epss = _value_map("eps")


def compiled_settings(optimizer: Optimizer) -> dict[str, Any]:
    """What is compiled into the program, and so has to stay the same in a replacement."""
    structure = optimizer._structure
    every = {"": optimizer._default, **optimizer._specific}
    modeless = structure["family"] == "SGD" and not any(values.has_momentum for values in every.values())
    return {
        "class": structure["family"],
        "mode": None if modeless else structure["mode"],
        "weight decay mode": structure.get("weight_decay_mode"),
        "clipping": optimizer._clipping,
        "constant loss scaling": optimizer._loss_scale_is_const and optimizer.getLossScalingVal(),
        "set of weights with their own values": sorted(optimizer._specific),
        # PopART leaves dampening out of the comparison.
        "constant values": {name: {**values.constants, "dampening": None} for name, values in every.items()},
    }


def check_replacement(compiled: dict[str, Any], replacement: Optimizer) -> None:
    for aspect, setting in compiled_settings(replacement).items():
        if setting != compiled[aspect]:
            raise popart_runtime_error(
                f"The new optimizer differs from the compiled one in its {aspect}: {setting!r:.300} against "
                f"{compiled[aspect]!r:.300}. Only values that were not declared constant can change."
            )
