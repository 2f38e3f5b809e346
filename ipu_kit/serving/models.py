"""Served models: a session or a generator as a function from named tensors to named tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from ipu_kit.serving.batcher import Arrays, Batcher
from ipu_kit.serving.decoding import Decoding
from ipu_kit.serving.limits import Limits, Refusal
from ipu_kit.serving.tensors import TEXT, require_known
from ipu_kit.serving.tokens import TokenInputs
from ipu_kit.session.signature import TensorSpec

_TEXTS = ("text", "text_pair")
# The settings that cost no more than a plain request does.
_SETTINGS = (
    *("max_new_tokens", "min_new_tokens", "do_sample", "seed", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "num_beams", "length_penalty", "language", "task"),
)


@dataclass(frozen=True)
class Declared:
    """A tensor in a model's metadata. -1 stands for any size."""

    dtype: np.dtype
    shape: tuple[int, ...]
    is_listed: bool = True  # if not, it is a label or another way to give an input


@dataclass(frozen=True)
class Prepared:
    """A request that has passed every check."""

    arrays: Arrays
    outputs: Mapping[str, Any]  # those that it can have
    length: int | None = None  # of its sequences before padding


class ForwardModel:
    def __init__(
        self, worker: Batcher, tokens: TokenInputs | None, labels: Sequence[str], pooling: str | None
    ) -> None:
        self.worker, self.tokens, self.labels, self.pooling = worker, tokens, labels, pooling
        self.signature = signature = worker.signature
        self.inputs = {
            name: _declared(spec, bool(tokens and name in tokens.fills), name in signature.required)
            for name, spec in signature.inputs.items()
        }
        self._takes_text = bool(tokens and tokens.has_tokenizer and _TEXTS[0] not in self.inputs)
        if self._takes_text:
            self.inputs.update(dict.fromkeys(_TEXTS, Declared(TEXT, (-1,), False)))
        self.outputs = {
            name: _declared(spec, bool(tokens and tokens.is_per_token(name, spec)))
            for name, spec in signature.outputs_for(signature.required).items()
        }

    def prepare(self, arrays: Arrays, parameters: Mapping[str, Any]) -> Prepared:
        tokens, length = self.tokens, None
        for name, array in arrays.items():
            require_known("input", name, self.inputs)
            if self.signature.takes_any_rows:
                _check_rows(name, array, self.worker.limits)
            if (array.dtype == TEXT) != (self.inputs[name].dtype == TEXT):
                raise Refusal(
                    400, f"The input {name!r} {'cannot' if array.dtype == TEXT else 'must'} be BYTES."
                )
        if tokens and self._takes_text and _TEXTS[0] in arrays:
            if not tokens.fills.keys().isdisjoint(arrays.keys() - {"labels"}):
                raise Refusal(400, "Send either text or tokens, not both.")
            _check_same_rows(arrays)
            columns = [_texts(name, arrays.pop(name)) for name in _TEXTS if name in arrays]
            arrays.update(tokens.encode(*columns, truncate=bool(parameters.get("truncate"))))
        elif tokens and tokens.ids in arrays and arrays[tokens.ids].ndim == 2:
            for name in tokens.fills.keys() & arrays.keys():
                self.signature.check_values(name, arrays[name])
            length, arrays = arrays[tokens.ids].shape[1], tokens.pad(arrays)
        arrays = self.checked(arrays)
        return Prepared(arrays, self.signature.outputs_for(arrays), length)

    def checked(self, arrays: Arrays) -> Arrays:
        """In the model's own types, so that they can join other requests' rows."""
        any_rows = self.signature.takes_any_rows
        for name, array in arrays.items():
            require_known("input", name, self.signature.inputs)
            if array.shape[any_rows:] != self.signature.inputs[name].shape[any_rows:]:
                shapes = f"{list(array.shape)}, and the model takes {list(self.inputs[name].shape)}"
                raise Refusal(400, f"The input {name!r} has the shape {shapes}.")
            self.signature.check_values(name, array)
        if any_rows:
            _check_same_rows(arrays)
        with np.errstate(over="ignore"):
            return {name: array.astype(self.inputs[name].dtype) for name, array in arrays.items()}

    async def infer(self, request: Prepared, names: Collection[str], parameters: Mapping[str, Any]) -> Arrays:
        specs, limit = {name: request.outputs[name] for name in names}, self.worker.limits.max_answer
        if self.signature.takes_any_rows:
            rows = len(next(iter(request.arrays.values())))
            size = rows * sum(spec.nbytes for spec in specs.values() if spec.batch_axis is not None)
            if size > limit and rows > 1:
                message = f"The outputs would take {size} bytes, and the limit is {limit}. Send fewer rows."
                raise Refusal(413, message)
        results = await self.worker.infer(request.arrays, list(names))
        return {
            name: array[:, : request.length]
            if self.tokens and self.tokens.is_per_token(name, specs[name])
            else array
            for name, array in results.items()
        }


class GeneratingModel:
    """The tensors have the names that Triton's own language model backends give them."""

    labels: Sequence[str] = ()

    def __init__(self, worker: Decoding) -> None:
        self.worker, generator = worker, worker.generator
        has_text, ids = generator.tokenizer is not None, np.dtype(np.int64)
        self.inputs = {
            name: Declared(type_.dtype, (-1, *type_.shape[1:])) for name, type_ in generator.features.items()
        }
        if not self.inputs:
            self.inputs = {"text_input": Declared(TEXT, (-1,))} if has_text else {}
            self.inputs["input_ids"] = Declared(ids, (-1, -1), not has_text)
            self.inputs["attention_mask"] = Declared(ids, (-1, -1), False)
        self.outputs = {"text_output": Declared(TEXT, (-1,))} if has_text else {}
        self.outputs.update(output_ids=Declared(ids, (-1, -1)), sequence_length=Declared(ids, (-1,)))

    def prepare(self, arrays: Arrays, parameters: Mapping[str, Any]) -> Prepared:
        for name, array in arrays.items():
            require_known("input", name, self.inputs)
            _check_rows(name, array, self.worker.limits)
        for name in parameters.keys() - {"binary_data_output"}:
            require_known("parameter", name, dict.fromkeys(_SETTINGS))
        if self.worker.generator.features:
            return Prepared(arrays, self.outputs)
        if arrays.keys() == {"text_input"}:
            prompts: Any = _texts("text_input", arrays["text_input"])
        else:
            ids = arrays.get("input_ids", np.zeros(0))
            mask = arrays.get("attention_mask", np.ones(ids.shape))
            if (
                "text_input" in arrays
                or ids.ndim != 2
                or ids.dtype.kind not in "iu"
                or mask.shape != ids.shape
            ):
                raise Refusal(
                    400, "Send text_input, or rows of input_ids with an attention_mask of their shape."
                )
            prompts = [row[kept != 0].tolist() for row, kept in zip(ids, mask)]
        rows = np.empty(len(prompts), object)
        for index, prompt in enumerate(prompts):
            rows[index] = self.worker.tokens_of(prompt)
        return Prepared({"input_ids": rows}, self.outputs)

    async def infer(self, request: Prepared, names: Collection[str], parameters: Mapping[str, Any]) -> Arrays:
        settings = {name: value for name, value in parameters.items() if name in _SETTINGS}
        main, arrays = next(iter(self.worker.generator.features), "input_ids"), dict(request.arrays)
        if main not in arrays:
            raise Refusal(400, f"The model also needs the input {main}.")
        _check_same_rows(arrays)
        rows = arrays.pop(main)
        pieces = await self.worker.finish(
            [
                (row, {**settings, **{name: array[index : index + 1] for name, array in arrays.items()}})
                for index, row in enumerate(rows)
            ]
        )
        lengths = np.array([len(piece.tokens) for piece in pieces], np.int64)
        ids = np.full((len(pieces), lengths.max()), -1, np.int64)
        ids[np.arange(lengths.max()) < lengths[:, None]] = [
            token for piece in pieces for token in piece.tokens
        ]
        texts = np.array([piece.text for piece in pieces], object)
        return {"text_output": texts, "output_ids": ids, "sequence_length": lengths}


Model = Union[ForwardModel, GeneratingModel]


def _declared(spec: TensorSpec, is_sequence: bool, is_listed: bool = True) -> Declared:
    shape = [
        -1 if axis == spec.batch_axis or (is_sequence and axis == 1) else size
        for axis, size in enumerate(spec.shape)
    ]
    return Declared(spec.dtype, tuple(shape), is_listed)


def _check_rows(name: str, array: np.ndarray, limits: Limits) -> None:
    if not array.ndim or not 0 < len(array) <= limits.max_rows:
        shape = list(array.shape)
        raise Refusal(
            400, f"The input {name!r} has the shape {shape}, and needs 1 to {limits.max_rows} rows."
        )


def _check_same_rows(arrays: Arrays) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise Refusal(400, f"The inputs must have the same number of rows: {counts}.")


def _texts(name: str, array: np.ndarray) -> list[str]:
    if array.dtype != TEXT or array.size != len(array):
        raise Refusal(400, f"The input {name!r} must be BYTES, with one text in each row.")
    return array.ravel().tolist()
