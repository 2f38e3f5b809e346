"""The graph of one step of continuous batching with chunked prefill, made from the graph of one token.

In each step every row takes one token at its own position, and one row may take a chunk of its prompt before that.
The chunk, and an encoder, are in branches that run only when they are needed. A lane with nothing to do works at
the last position, which no token ever reads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipu_kit import spec
from ipu_kit.generation.token_model import (
    KEYS_OR_VALUES,
    LOGITS,
    NEW,
    POSITION,
    RECURRENT,
    SOURCE,
    TOKEN,
    TokenModel,
)
from ipu_kit.graph.branches import only_if
from ipu_kit.graph.dtypes import BOOL, INT32, INT64
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, Port, Scope, TensorType, Weight
from ipu_kit.graph.state import StateEntry, Whole
from ipu_kit.graph.updates import UPDATE
from ipu_kit.graph.vectorize import Lanes

FLOAT = np.dtype("float32")
# Every stream is sent in every step, so a source goes in pieces: this many tokens, or this share of its features.
_TOKENS_IN_A_PIECE, _PIECES_OF_FEATURES = 64, 16


@dataclass(frozen=True)
class StepSizes:
    rows: int
    chunk: int  # 0 for none
    candidates: int | None  # the best tokens that each row returns, or None for all its logits


def piece_sizes(model: TokenModel) -> dict[str, tuple[int, int]]:
    """For each of the encoder's inputs, the number of its pieces and their size."""
    if "input_ids" in model.sources:
        count = -(-model.sources["input_ids"].size // _TOKENS_IN_A_PIECE)
        return dict.fromkeys(model.sources, (count, _TOKENS_IN_A_PIECE))
    count = _PIECES_OF_FEATURES
    return {name: (count, -(-type_.size // count)) for name, type_ in model.sources.items()}


def step_graph(model: TokenModel, sizes: StepSizes) -> Graph:
    return _Builder(model, sizes).build()


class _Builder:
    def __init__(self, model: TokenModel, sizes: StepSizes) -> None:
        self._model, self._graph, self._sizes = model, model.graph, sizes
        self._emit = Emitter(model.graph).at(Node("", (), (), scope=model.graph.scopes[0]))
        self._emit.graph.inputs, self._emit.graph.outputs = [], []
        self._rows = Lanes(self._emit, model.graph.types, sizes.rows)
        self._chunk = Lanes(self._emit, model.graph.types, sizes.chunk)
        self._source = Lanes(self._emit, model.graph.types, 1)
        self._given = {port.name: port.tensor for port in model.graph.inputs}
        self._results = {port.name: self._behind_copies(port.tensor) for port in model.graph.outputs}
        self._streams: dict[str, str] = {}
        self._slots: dict[int, str] = {}

    def _behind_copies(self, tensor: str) -> str:
        producers = self._graph.producers()
        while tensor in producers and producers[tensor].op == "Identity":
            tensor = producers[tensor].inputs[0]
        return tensor

    def build(self) -> Graph:
        graph, model = self._graph, self._model
        caches = {port.tensor: port.name for port in model.ports(KEYS_OR_VALUES)}
        states = {port.tensor: port.name for port in model.ports(RECURRENT)}
        per_token = graph.downstream([self._given[TOKEN], self._given[POSITION], *caches, *states])
        per_source = graph.downstream(port.tensor for port in model.ports(SOURCE)) - per_token
        replacing = {self._results[NEW + name]: tensor for tensor, name in states.items()}
        self._add_streams()
        for node in graph.nodes:
            self._emit.at(node)
            if not per_source.isdisjoint(node.outputs):
                self._source.add(node)
                continue
            if per_token.isdisjoint(node.outputs):
                self._emit.keep(node)
                continue
            for name in (name for name in node.inputs if name not in self._rows):
                if name in caches:
                    self._keep_keys_or_values(name, caches[name])
                elif name in states:
                    self._read_recurrent(name, states[name])
                elif name in per_source:
                    self._keep_encoded(name)
            # Pruning drops what the chunk computes after its last write to the cache.
            for lanes in (self._chunk, self._rows) if self._sizes.chunk else (self._rows,):
                lanes.add(node)
            for name in filter(replacing.__contains__, node.outputs):
                self._write_recurrent(replacing[name], states[replacing[name]], name)
        self._add_outputs(self._rows.each(self._results[LOGITS]))
        return self._emit.finish()

    def _stream(self, name: str, size: int, dtype: np.dtype = INT32) -> str:
        tensor = self._streams[name] = self._emit.fresh(name)
        self._emit.graph.types[tensor] = TensorType(dtype, (size,))
        self._emit.graph.inputs.append(Port(name, tensor, dtype.name))
        return tensor

    def _add_streams(self) -> None:
        emit, sizes = self._emit, self._sizes
        idle = emit.constant(self._model.facts.max_length - 1, INT32)
        self._rows.bind(self._given[TOKEN], self._stream("tokens", sizes.rows))
        self._rows.bind(self._given[POSITION], self._stream("positions", sizes.rows))
        self._is_busy = emit.op("Less", [self._streams["positions"], idle])
        if sizes.rows > 1:
            self._stream("parents", sizes.rows)
        if sizes.chunk:
            self._chunk.bind(self._given[TOKEN], self._stream("chunk_tokens", sizes.chunk))
            self._chunk.bind(self._given[POSITION], self._stream("chunk_positions", sizes.chunk))
            self._has_chunk = emit.op("Less", [emit.slice(self._streams["chunk_positions"], 0, 0, 1), idle])
            if sizes.rows > 1:
                self._stream("chunk_row", 1)
        if self._model.sources:
            receivers, piece = self._stream("receivers", sizes.rows), self._stream("piece", 1)
            self._receives = emit.cast(receivers, BOOL)
            self._encodes = emit.cast(emit.op("ReduceMax", [receivers], axes=[0], keepdims=1), BOOL)
            for name in self._model.sources:
                self._assemble_source(name, piece)

    def _variable(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> str:
        graph, name, zeros = self._emit.graph, f"cache.{name}", np.broadcast_to(np.zeros((), dtype), shape)
        graph.weights[name], graph.types[name] = Weight(zeros, trainable=False), TensorType(dtype, shape)
        graph.state[name] = StateEntry(
            zeros, shape, dtype.name, Whole(name), is_parameter=False, persistent=False
        )
        return name

    def _update(self, variable: str, value: str) -> None:
        self._emit.op(UPDATE, [variable, value], domain=spec.GRAPHCORE_DOMAIN)

    def _for_each_row(self, flags: str, like: str) -> str:
        return self._emit.reshape(flags, (-1, *[1] * (len(self._emit.type(like).shape) - 1)))

    def _inherited(self, variable: str) -> str:
        """Each row continues from its parent's, which in beam search is another row."""
        if self._sizes.rows == 1:
            return variable
        return self._emit.op("Gather", [variable, self._streams["parents"]], axis=0)

    def _hand_out(self, tensor: str, held: str) -> None:
        """`held` has the values of `tensor` for each row."""
        self._rows.bind(tensor, held)
        if self._sizes.chunk:
            if self._sizes.rows > 1:
                held = self._emit.op("Gather", [held, self._streams["chunk_row"]], axis=0)
            self._chunk.bind(tensor, held, batched=False)

    def _keep_keys_or_values(self, tensor: str, name: str) -> None:
        emit, type_, new = self._emit, self._graph.types[tensor], self._results[NEW + name]
        *heads, length, width = type_.shape
        shape = (self._sizes.rows, math.prod(heads) * length, width)
        entries = self._rows.reshape(self._rows.each(new), (-1, width))
        if self._sizes.chunk:
            of_chunk = emit.reshape(self._chunk.each(new), (-1, width))
            entries = emit.concat([entries, only_if(emit, self._has_chunk, of_chunk)], 0)
        slots = self._slots_for(math.prod(heads))
        if emit.type(slots).size == 1:  # PopART does not take a single index for a vector.
            slots = emit.expand(slots, (1, width))
        variable = self._variable(name, type_.dtype, shape)
        table = emit.reshape(self._inherited(variable), (-1, width))
        settings: dict[str, Any] = {"axis": 0, "axis_size": shape[0] * shape[1], "reduction": "none"}
        (table,) = emit.multi_op(
            "ScatterReduce", [entries, slots, table], 1, domain=spec.GRAPHCORE_DOMAIN, **settings
        )
        held = emit.reshape(table, shape)
        self._update(variable, held)
        self._hand_out(tensor, held)

    def _slots_for(self, heads: int) -> str:
        """Where each lane's entry for each head goes, in a cache that is laid out by row, head and position."""
        if heads not in self._slots:
            emit, streams, length = self._emit, self._streams, self._model.facts.max_length
            starts = [
                emit.op(
                    "Add", [streams["positions"], emit.constant(np.arange(self._sizes.rows) * heads * length)]
                )
            ]
            if self._sizes.chunk:
                starts.append(streams["chunk_positions"])
            if "chunk_row" in streams:
                row_start = emit.op("Mul", [streams["chunk_row"], emit.constant(heads * length, INT32)])
                starts[1] = emit.op("Add", [starts[1], row_start])
            column = emit.reshape(emit.concat(starts, 0), (-1, 1))
            self._slots[heads] = emit.reshape(
                emit.op("Add", [column, emit.constant(np.arange(heads) * length)]), (-1,)
            )
        return self._slots[heads]

    def _read_recurrent(self, tensor: str, name: str) -> None:
        emit, type_ = self._emit, self._graph.types[tensor]
        held = self._inherited(self._variable(name, type_.dtype, (self._sizes.rows, *type_.shape)))
        goes_on = self._for_each_row(emit.cast(self._streams["positions"], BOOL), held)
        self._rows.bind(tensor, emit.op("Where", [goes_on, held, emit.constant(0, type_.dtype)]))

    def _write_recurrent(self, tensor: str, name: str, new: str) -> None:
        if tensor not in self._rows:
            return  # Nothing reads it.
        emit, value = self._emit, self._rows.each(new)
        kept = emit.op("Where", [self._for_each_row(self._is_busy, value), value, self._rows.each(tensor)])
        self._update(f"cache.{name}", kept)

    def _assemble_source(self, name: str, piece: str) -> None:
        emit, type_, (count, size) = self._emit, self._model.sources[name], piece_sizes(self._model)[name]
        variable = held = self._variable(SOURCE + name, type_.dtype, (count, size))
        if (
            "input_ids" in self._model.sources
        ):  # The first piece clears the rest, so padding need not be sent.
            held = emit.op("Where", [emit.cast(piece, BOOL), held, emit.constant(0, type_.dtype)])
        is_next = emit.op("Equal", [emit.constant(np.arange(count)[:, None]), piece])
        held = emit.op("Where", [is_next, self._stream(SOURCE + name, size, type_.dtype), held])
        self._update(variable, held)
        self._source.bind(self._given[SOURCE + name], emit.slice(emit.reshape(held, (-1,)), 0, 0, type_.size))

    def _keep_encoded(self, tensor: str) -> None:
        """What the decoder reads of the source, such as cross-attention's keys, is computed once and kept."""
        emit, type_ = self._emit, self._graph.types[tensor]
        variable = self._variable(emit.fresh("encoded"), type_.dtype, (self._sizes.rows, *type_.shape))
        fresh = only_if(emit, self._encodes, self._source.each(tensor))
        held = emit.op("Where", [self._for_each_row(self._receives, variable), fresh, variable])
        self._update(variable, held)
        self._hand_out(tensor, held)

    def _add_outputs(self, logits: str) -> None:
        emit, count = self._emit, self._sizes.candidates
        emit.at(Node("", (), (), scope=Scope("", self._graph.scopes[0], {"precision": "fp32"})))
        logits = emit.cast(emit.reshape(logits, (self._sizes.rows, -1)), FLOAT)
        outputs = {"scores": emit.identity(logits)}
        if count is not None:
            missing = max(count - self._model.facts.vocab_size, 0)
            padded = emit.concat(
                [logits, emit.constant(np.full((self._sizes.rows, missing), -np.inf, FLOAT))], 1
            )
            scores, ids = emit.multi_op("TopK", [padded, emit.constant([count], INT64)], 2, axis=1)
            # Relative to the best, so that the host can work out probabilities.
            shares = emit.op("Exp", [emit.op("Sub", [logits, emit.slice(scores, 1, 0, 1)])])
            outputs = {
                "scores": scores,
                "ids": ids,
                "total": emit.op("ReduceSum", [shares], axes=[1], keepdims=1),
            }
        emit.graph.outputs = [
            Port(name, tensor, emit.type(tensor).dtype.name) for name, tensor in outputs.items()
        ]
