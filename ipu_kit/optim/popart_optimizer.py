"""Turns an OptimizerSpec into PopART's optimizer, by way of a description that is plain JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ipu_kit.errors import ConfigError
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import Group, OptimizerSpec

# PopART streams these to the device, so that a new value needs no compile and misses no cache.
_STREAMED = ("lr", "weight_decay", "momentum", "beta1", "beta2")

# For each of PopART's classes: the fields of StateSettings -> its keywords.
_TYPE_KEYWORDS = {
    "SGD": {"accum_type": "accumType", "accl1_type": "accl1Type"},
    "Adam": {name: name for name in ("accum_type", "accl1_type", "accl2_type")},
    "Adaptive": {name: name for name in ("accum_type", "accl1_type", "accl2_type", "accl3_type")},
}


def describe_for_popart(
    spec: OptimizerSpec, tensors: Mapping[str, Sequence[str]], settings: StateSettings
) -> dict[str, Any]:
    """What `make_popart_optimizer` needs. `tensors` maps each parameter to its initializers' ids."""
    settings = settings.merged_with(spec)
    _refuse_sharded_lamb(spec, tensors)
    _warn_of_unused_settings(spec, settings)
    _warn_of_half_squares(spec, settings)
    # The largest group supplies the defaults, so that the fewest tensors need values of their own.
    largest, *others = sorted(spec.active_groups(), key=lambda group: -len(group.names)) or spec.groups[:1]
    rule = spec.rule
    return {
        "class": rule.popart_class,
        "mode": _mode(spec, largest, settings),
        "weight_decay_mode": "Decay" if rule.decoupled_decay else "L2Regularization",
        "types": {
            keyword: _type(name, settings) for name, keyword in _TYPE_KEYWORDS[rule.popart_class].items()
        },
        "loss_scaling": [
            settings.fixed_loss_scale,
            settings.loss_scaling != "auto" and not settings.variable_loss_scaling,
        ],
        "clip_norm": _clip_norm(spec, settings),
        "defaults": _values(spec, largest, settings),
        "specific": [
            {
                "tensors": [tensor for name in group.names for tensor in tensors.get(name, ())],
                "values": _values(spec, group, settings),
            }
            for group in others
        ],
    }


def make_popart_optimizer(popart: Any, description: Mapping[str, Any]) -> Any:
    """`popart` is the real module or the emulator."""
    kind = description["class"]
    keywords = {keyword: getattr(popart.DataType, name) for keyword, name in description["types"].items()}
    if kind == "SGD":
        # Combined holds a velocity already advanced by the next step's momentum, so schedules would lag.
        keywords["accumulatorAndMomentum"] = popart.SGDAccumulatorAndMomentum.Separate
    else:
        keywords["mode"] = getattr(getattr(popart, f"{kind}Mode"), description["mode"])
        keywords["weight_decay_mode"] = getattr(popart.WeightDecayMode, description["weight_decay_mode"])
    if description["clip_norm"] is not None:
        keywords["clip_norm_settings"] = [popart.ClipNormSettings.clipAllWeights(description["clip_norm"])]
    defaults = {_default_key(key): tuple(value) for key, value in description["defaults"].items()}
    defaults["lossScaling"] = tuple(description["loss_scaling"])
    optimizer = getattr(popart, kind)(defaults, **keywords)
    for group in description["specific"]:
        values = {key: tuple(value) for key, value in group["values"].items()}
        for tensor in group["tensors"]:
            optimizer.insertSpecific(tensor, values)
    return optimizer


def _default_key(key: str) -> str:
    return key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}"


def _type(name: str, settings: StateSettings) -> str:
    if name == "accum_type" and not settings.has_accumulators:
        # There is no accumulator. Told FLOAT, PopART would take an fp16 gradient for fp32 and skip the cast
        # before it removes the loss scale, so small gradients would vanish. UNDEFINED is the weight's type.
        return "UNDEFINED"
    return getattr(settings, name) or "FLOAT"


def _mode(spec: OptimizerSpec, group: Group, settings: StateSettings) -> str:
    variants = {"centered": group.values.get("centered"), "no_bias": settings.use_no_bias_optimizer}
    chosen = (mode for variant, mode in spec.rule.popart_modes.items() if variants[variant])
    return next(chosen, spec.rule.popart_mode)


def _values(spec: OptimizerSpec, group: Group, settings: StateSettings) -> dict[str, list[Any]]:
    """{PopART's key: [value, is constant]}."""
    values = {**group.values, **dict(zip(("beta1", "beta2"), group.values.get("betas", ())))}
    streamed = set(_STREAMED)
    if not group.has_momentum:
        # A constant 0 is what spares the buffer. Without momentum, torch ignores dampening.
        streamed.remove("momentum")
        values.update(momentum=0, dampening=0, nesterov=False)
    if "max_weight_norm" in values:
        values["max_weight_norm"] = _max_weight_norm(spec, values["max_weight_norm"], settings)
    return {key: [float(values[name]), name not in streamed] for name, key in spec.rule.popart_values.items()}


def _max_weight_norm(spec: OptimizerSpec, own: float, settings: StateSettings) -> float:
    if settings.max_weight_norm is None:
        return own
    if own not in (settings.max_weight_norm, spec.rule.defaults["max_weight_norm"]):
        raise ConfigError(
            f"The strategy has max_weight_norm={settings.max_weight_norm} but the optimizer has {own}. "
            "Set it in one place."
        )
    return settings.max_weight_norm


def _clip_norm(spec: OptimizerSpec, settings: StateSettings) -> float | None:
    """The limit at which PopART clips as `clip_grad_norm_(parameters, max_grad_norm)` does."""
    if settings.max_grad_norm is None or settings.max_grad_norm == float("inf"):
        return None
    if spec.rule.popart_class == "Adaptive":
        raise ConfigError(
            f"PopART cannot clip gradients under {spec.algorithm}. Unset max_grad_norm, or use adamw."
        )
    if spec.rule.popart_class == "SGD":
        return settings.max_grad_norm * _sgd_clip_scale(spec, settings)
    if not spec.rule.decoupled_decay and any(group.values["weight_decay"] for group in spec.active_groups()):
        spec.warn_once(
            f"With max_grad_norm, PopART clips {spec.algorithm}'s gradient after adding the weight decay, "
            "and torch's clip_grad_norm_ before. Use adamw, or no weight decay, for the same weights."
        )
    return float(settings.max_grad_norm)


def _sgd_clip_scale(spec: OptimizerSpec, settings: StateSettings) -> float:
    """How many times larger than the mean gradient is the tensor that PopART clips."""
    with_momentum = {group.has_momentum for group in spec.active_groups()}
    if len(with_momentum) > 1:
        raise ConfigError(
            "max_grad_norm cannot be used when only some of SGD's parameter groups have momentum: PopART "
            "would take one norm over gradients and velocities. Give all groups a momentum, or none."
        )
    if True in with_momentum:
        spec.warn_once(
            "With max_grad_norm, PopART clips the velocity of SGD with momentum, not the gradient as torch's "
            "clip_grad_norm_ does, so the weights will differ. Plain SGD and adamw clip as torch does."
        )
        return 1.0
    if settings.loss_scaling == "auto" or settings.variable_loss_scaling:
        raise ConfigError(
            "max_grad_norm cannot be used with plain SGD and a loss scale that varies: PopART clips the gradient "
            "while it is still scaled. Use a fixed loss_scaling, or adamw."
        )
    scale = settings.fixed_loss_scale * settings.summed_gradients
    if settings.enable_fp16 and scale > 1 and _type("accum_type", settings) != "FLOAT":
        spec.warn_once(
            f"With plain SGD, PopART takes the norm of the fp16 gradient times {scale:g}, which overflows "
            f"above a norm of {256 / scale:g}. Use adamw, or accumulate gradients in FLOAT."
        )
    return scale


def _refuse_sharded_lamb(spec: OptimizerSpec, tensors: Mapping[str, Sequence[str]]) -> None:
    if spec.algorithm != "lamb":
        return
    split = [name for name in spec.group_of if len(tensors.get(name, ())) > 1]
    if split:
        raise ConfigError(
            f"lamb cannot train {', '.join(map(repr, split))}: each is split into pieces, and PopART "
            "would give every piece a trust ratio of its own. Keep these weights whole, or use adamw."
        )


def _warn_of_unused_settings(spec: OptimizerSpec, settings: StateSettings) -> None:
    rule = spec.rule
    used = {
        "use_no_bias_optimizer": "no_bias" in rule.popart_modes,
        "max_weight_norm": "max_weight_norm" in rule.defaults,
    }
    for name, is_used in used.items():
        if getattr(settings, name) and not is_used:
            spec.warn_once(f"The option {name} has no effect on {spec.algorithm}.")
    has_second = any(slot.popart == "Accl2___" for slot in rule.slots)
    types = (settings.accl2_type, settings.accl1_type or "FLOAT")
    if rule.popart_class == "Adaptive" and has_second and types[0] not in (None, types[1]):
        spec.warn_once(f"PopART ignores accl2_type under {spec.algorithm}: that state takes accl1_type.")


def _warn_of_half_squares(spec: OptimizerSpec, settings: StateSettings) -> None:
    setting = {"Adam": "accl2_type", "Adaptive": "accl1_type"}.get(spec.rule.popart_class)
    is_spared = spec.algorithm in ("adamax", "adadelta")  # One keeps no squares; the other adds eps to them.
    if setting and getattr(settings, setting) == "FLOAT16" and not is_spared:
        spec.warn_once(
            f"{setting} keeps {spec.algorithm}'s squared gradients in fp16, where small ones become zero. The "
            "update is then divided by eps alone, and training may diverge. Unset it, or raise eps."
        )
