"""Rewrites of attention, normalisation, dropout and embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.findings import Refusal
from ipu_kit.capture.rewrites.table import OnnxOp, along, rewrites


@rewrites("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> OnnxOp:
    if input.dim() == weight.dim() == 2 and bias is not None:
        return OnnxOp("Gemm", [input, weight, bias], {"transB": 1})
    matrix = OnnxOp("Transpose", [weight], {"perm": [1, 0]}) if weight.dim() == 2 else weight
    product = OnnxOp("MatMul", [input, matrix])
    return product if bias is None else OnnxOp("Add", [product, bias])


@rewrites("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    # Scaling first keeps the products within fp16's range.
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        scores = scores + _bias(torch.ones(scores.shape[-2:], dtype=torch.bool).tril())
    if attn_mask is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    # A query that may attend to nothing yields zeros, not NaN.
    allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -math.inf
    attends = allowed.any(-1, keepdim=True)
    bias = torch.where(attends, _bias(attn_mask) if allowed is attn_mask else attn_mask, 0.0)
    return (functional.dropout((scores + bias).softmax(-1), dropout_p) @ value) * attends.to(value.dtype)


def _bias(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -math.inf)


@rewrites("_safe_softmax")
def safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    is_masked = (input == -math.inf).all(dim, keepdim=True)
    return input.masked_fill(is_masked, 0).softmax(dim, dtype=dtype).masked_fill(is_masked, 0)


@rewrites("embedding")
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    learns = weight.requires_grad and torch.is_grad_enabled()
    if learns and scale_grad_by_freq:
        raise Refusal("PopART cannot scale an embedding's gradient by frequency.", "Turn it off.", "gradient")
    if padding_idx < 0 and not scale_grad_by_freq:
        return OnnxOp("Gather", [weight, indices], {"non_negative": 1})
    rows = torch.embedding(weight, indices)
    return torch.where((indices == padding_idx).unsqueeze(-1), rows.detach(), rows) if learns else rows


@rewrites("layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> OnnxOp:
    scale = torch.ones(normalized_shape) if weight is None else weight
    return OnnxOp(
        "LayerNormalization", [input, scale, bias], {"axis": -len(normalized_shape), "epsilon": float(eps)}
    )


@rewrites("native_layer_norm")
def layer_norm_with_statistics(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    node = replace(layer_norm(*args, **kwargs), outputs=3)
    return node, node.output(1), node.output(2)


@rewrites("rms_norm")
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    mean_square = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normalized = input * torch.rsqrt(mean_square + (torch.finfo(input.dtype).eps if eps is None else eps))
    return normalized if weight is None else normalized * weight


@rewrites("_weight_norm")
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    squares = (v * v).sum(axes, keepdim=True) if axes else v * v
    return v * (g / squares.sqrt())


@rewrites("dropout")
def dropout(input: Tensor, p: float, train: bool) -> Any:
    if not train or p == 0:
        return input
    ratio = torch.tensor(p, dtype=torch.float32)
    return input * 0 if p == 1 else OnnxOp("Dropout", [input, ratio, torch.tensor(True)])


@rewrites("feature_dropout")
def feature_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return input
    return input * _keep(_channels(input), p) * (1 / (1 - p) if p < 1 else 0.0)


@rewrites("alpha_dropout")
def alpha_dropout(input: Tensor, p: float, train: bool, shape: Sequence[int] | None = None) -> Tensor:
    if not train or p in (0, 1):
        return dropout(input, p, train)
    saturation = -1.7580993408473766  # SELU's limit, to which dropped units are set
    keep = _keep(input.shape if shape is None else shape, p)
    gain = ((1 - p) * (1 + p * saturation**2)) ** -0.5
    return (input * keep + (1 - keep - p) * saturation) * gain


@rewrites("feature_alpha_dropout")
def feature_alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return alpha_dropout(input, p, train, _channels(input))


def _channels(input: Tensor) -> list[int]:
    return [*input.shape[:2], *[1] * (input.dim() - 2)]


def _keep(shape: Sequence[int], p: float) -> Tensor:
    return (torch.rand(shape) >= p).float()


@rewrites("batch_norm")
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if running_mean is not None:
        scale = input.new_ones(input.shape[1]) if weight is None else weight
        shift = input.new_zeros(input.shape[1]) if bias is None else bias
        # ONNX's momentum is the share of the old value.
        attrs = {"epsilon": float(eps), "momentum": 1 - float(momentum), "training_mode": int(training)}
        inputs = [input, scale, shift, running_mean, running_var]
        return OnnxOp("BatchNormalization", inputs, attrs, outputs=3 if training else 1)
    variance, mean = torch.var_mean(input, [0, *range(2, input.dim())], unbiased=False, keepdim=True)
    return _affine((input - mean) * torch.rsqrt(variance + eps), weight, bias)


def _affine(normalized: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    per_channel = along(normalized, 1)
    scaled = normalized if weight is None else normalized * weight.reshape(per_channel)
    return scaled if bias is None else scaled + bias.reshape(per_channel)


@rewrites("instance_norm")
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not use_input_stats:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        raise Refusal(
            "The device would lose the updates of InstanceNorm's running statistics.",
            "Build it with track_running_stats=False, or put it in eval mode.",
        )
    return torch.group_norm(input, input.shape[1], weight, bias, eps)


@rewrites("group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> OnnxOp:
    scale = torch.ones(input.shape[1]) if weight is None else weight
    shift = torch.zeros(input.shape[1]) if bias is None else bias
    return OnnxOp(
        "GroupNormalization", [input, scale, shift], {"num_groups": num_groups, "epsilon": float(eps)}
    )


@rewrites("functional.embedding_bag")
def embedding_bag(input: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor:
    names = ("max_norm", "norm_type", "scale_grad_by_freq", "padding_idx")
    rows = functional.embedding(input.reshape(-1), weight, **{name: options[name] for name in names})
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"].reshape(-1, 1)
    steps = torch.arange(len(rows))
    if offsets is None:
        count, bags = len(input), steps // input.shape[1]
    else:
        count = len(offsets) - options["include_last_offset"]
        bags = torch.searchsorted(offsets, steps, right=True) - 1
    if options["padding_idx"] is not None:
        bags = bags.masked_fill(input.reshape(-1) == options["padding_idx"] % len(weight), count)
    reduction = {"max": "amax"}.get(options["mode"], options["mode"])
    # The extra bag takes the rows that count for nothing.
    bagged = rows.new_zeros(count + 1, rows.shape[1])
    return bagged.scatter_reduce(
        0, bags.unsqueeze(1).expand(rows.shape), rows, reduction, include_self=False
    )[:count]
