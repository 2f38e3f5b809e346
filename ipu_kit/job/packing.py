"""Sequence packing for transformers models: several texts in one row, each computed as if it were alone.

Model families and releases take masks and positions in many forms, so these are applied underneath the model: to each
softmax over a row's tokens, and to the table of positions. A trial against single texts refuses what that misses.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.job.user_code import blamed_on

_POSITION_TABLES = ("position_embeddings", "wpe")
_TRIAL_LENGTHS = (3, 5, 2)


def packed_view(model: Any, slots: int) -> torch.nn.Module:
    """`model` with a forward for packed rows of up to `slots` texts. Its modules, and their names, are shared."""
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    if not (
        is_classifier or (getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder)
    ):
        raise ConfigError(
            f"data.pack takes a causal language model or a sequence classifier of transformers, and this is a "
            f"{type(model).__name__}. Leave pack out."
        )
    own = type(model).forward

    def forward(
        self: Any,
        input_ids: Tensor,
        segment_ids: Tensor,
        position_ids: Tensor,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> dict[str, Tensor]:
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        with _restarted_positions(self, own, position_ids) as more, _WithinTexts(segment_ids):
            inputs.update(more)
            if not is_classifier:
                result = own(self, **inputs, labels=labels, return_dict=True)
                return {name: result[name] for name in ("loss", "logits") if name in result}
            logits = _classify(self, own, inputs, segment_ids, position_ids, slots)
        return {"logits": logits} if labels is None else {"loss": _loss(logits, labels), "logits": logits}

    view = copy.copy(model)
    view.__class__ = type(
        type(model).__name__, (type(model),), {"forward": forward, "__module__": type(model).__module__}
    )
    _try_out(model, view, min(slots, len(_TRIAL_LENGTHS)) if is_classifier else len(_TRIAL_LENGTHS))
    return view


class _WithinTexts(TorchFunctionMode):
    """Each layer makes its own mask, so that only the texts' numbers travel between IPUs."""

    def __init__(self, segments: Tensor) -> None:
        super().__init__()
        self._segments = segments

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = {**dict(zip(names, args)), **kwargs}
            tensors = [given.pop(name) for name in names[:3]]
            return func(*tensors, **{**given, **self._attention(given)})
        if func in (functional.softmax, torch.softmax, Tensor.softmax) and args:
            (rows, length), scores = self._segments.shape, args[0]
            if scores.ndim == 4 and (scores.shape[0], *scores.shape[2:]) == (rows, length, length):
                args = (self._masked(scores), *args[1:])
        return func(*args, **kwargs)

    def _same_text(self) -> Tensor:
        return self._segments[:, None, :, None] == self._segments[:, None, None, :]

    def _masked(self, scores: Tensor) -> Tensor:
        return torch.where(self._same_text(), scores, scores.new_full((), torch.finfo(scores.dtype).min))

    def _attention(self, given: Mapping[str, Any]) -> dict[str, Any]:
        mask = given.get("attn_mask")
        if given.get("is_causal"):
            positions = torch.arange(self._segments.shape[1])
            mask = positions[:, None] >= positions
        if mask is None:
            mask = self._same_text()
        else:
            mask = self._masked(mask) if mask.is_floating_point() else mask & self._same_text()
        return {"attn_mask": mask, "is_causal": False}


@contextmanager
def _restarted_positions(
    model: Any, forward: Callable[..., Any], positions: Tensor
) -> Iterator[dict[str, Tensor]]:
    """Yields the inputs to add. A model with relative positions needs none."""
    for holder in model.modules():
        for name, table in holder.named_children():
            if name in _POSITION_TABLES and isinstance(table, torch.nn.Embedding):
                first = 0 if table.padding_idx is None else table.padding_idx + 1  # as RoBERTa counts
                with table.register_forward_pre_hook(lambda *_, first=first: (positions + first,)):
                    yield {}
                return
    yield {"position_ids": positions} if "position_ids" in inspect.signature(forward).parameters else {}


def _classify(
    model: Any,
    own: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    segments: Tensor,
    positions: Tensor,
    slots: int,
) -> Tensor:
    """[rows, slots, classes]. An encoder's head reads a text's first token, and a decoder's its last."""

    def picked(hidden: Tensor, marks: Tensor) -> Tensor:
        chosen = (segments * marks)[:, None, :] == torch.arange(1, slots + 1)[:, None]
        return chosen.to(hidden.dtype) @ hidden

    if hasattr(model, "score"):
        following = torch.cat([segments[:, 1:], torch.zeros_like(segments[:, :1])], 1)
        return model.score(picked(model.base_model(**inputs)[0], following != segments))

    def as_rows(hidden: Tensor) -> Tensor:
        return picked(hidden, positions == 0).flatten(0, 1)[:, None]

    def replace_hidden(module: Any, args: Any, output: Any) -> None:
        output["last_hidden_state"] = as_rows(output["last_hidden_state"])

    with ExitStack() as hooks:
        pooler = getattr(model.base_model, "pooler", None)
        if pooler is None or isinstance(pooler, torch.nn.Linear):  # ALBERT's is given the first token alone.
            body = model.base_model if pooler is None else model.base_model.encoder
            hooks.enter_context(body.register_forward_hook(replace_hidden))
        else:
            hooks.enter_context(pooler.register_forward_pre_hook(lambda _, args: (as_rows(args[0]),)))
        logits = own(model, **inputs, return_dict=True)["logits"]
    return logits.reshape(len(segments), slots, -1)


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the texts, as transformers takes it for classes, one number, or several labels."""
    if not labels.is_floating_point():
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED_LABEL)
    labels = labels.reshape(logits.shape)
    counted = (labels != IGNORED_LABEL).to(logits.dtype)
    labels = labels * counted
    losses = (
        (logits - labels) ** 2 if logits.shape[-1] == 1 else functional.softplus(logits) - logits * labels
    )
    return (losses * counted).sum() / counted.sum()


def _try_out(model: Any, view: torch.nn.Module, count: int) -> None:
    config, lengths = model.config, _TRIAL_LENGTHS[:count]
    usable = [token for token in range(5, 40) if token != config.pad_token_id and token < config.vocab_size]
    texts = torch.tensor((usable * 2)[: sum(lengths)]).split(lengths)
    segments = torch.cat([torch.full((length,), number) for number, length in enumerate(lengths, 1)])
    modes = {module: module.training for module in model.modules()}
    fault = "its results for a packed text differ from those for the text alone"
    try:
        with torch.no_grad(), blamed_on("a trial"):
            model.eval()
            alone = [
                model(input_ids=text[None], attention_mask=torch.ones_like(text)[None]) for text in texts
            ]
            expected = torch.cat([result["logits"].flatten(0, -2) for result in alone])
            positions = torch.cat([torch.arange(length) for length in lengths])
            found = view(torch.cat(texts)[None], segments[None], positions[None])["logits"][
                0, : len(expected)
            ]
            if (found - expected).abs().max() <= 1e-4 * expected.abs().max():
                return
    except ModelError as error:
        fault = str(error)
    finally:
        for module, mode in modes.items():
            module.training = mode
    raise ModelError(
        f"data.pack cannot keep the texts apart in a {type(model).__name__}: {fault}. Leave pack out."
    )
