"""Rewrites of recurrent layers and cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, rewrites


@rewrites("lstm_cell")
def lstm_cell(
    input: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    gates = functional.linear(input, w_ih, b_ih) + functional.linear(hx[0], w_hh, b_hh)
    admit, forget, candidate, emit = gates.chunk(4, -1)
    cell = forget.sigmoid() * hx[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


@rewrites("gru_cell")
def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    new, old = (
        functional.linear(input, w_ih, b_ih).chunk(3, -1),
        functional.linear(hx, w_hh, b_hh).chunk(3, -1),
    )
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hx - candidate)


def _plain_cell(
    activation: Callable[[Tensor], Tensor],
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Tensor:
    return activation(functional.linear(input, w_ih, b_ih) + functional.linear(hx, w_hh, b_hh))


def _layers(name: str, input: Tensor, hx: Any, *rest: Any) -> Any:
    """Layer by layer. ONNX has no projection, so an LSTM with one is unrolled."""
    if not isinstance(rest[1], bool):  # a packed sequence
        return NotImplemented
    weights, has_biases, layers, dropout, train, bidirectional, batch_first = rest
    states = list(hx) if name == "lstm" else [hx]
    is_projected = states[0].shape[-1] != states[-1].shape[-1]
    if layers == 1 and not batch_first and not is_projected:
        return _one_layer(name, input, states, weights)
    sequence, finals = input.transpose(0, 1) if batch_first else input, []
    count, directions = len(weights) // layers, 1 + bidirectional
    for layer in range(layers):
        own = weights[layer * count : (layer + 1) * count]
        start = [state.narrow(0, layer * directions, directions) for state in states]
        sequence = functional.dropout(sequence, dropout, train) if layer else sequence
        if is_projected:
            sequence, *final = _projected_lstm(sequence, start, own)
        else:
            settings = (has_biases, 1, 0.0, train, bidirectional, False)
            sequence, *final = getattr(torch, name)(
                sequence, start if name == "lstm" else start[0], own, *settings
            )
        finals.append(final)
    return (sequence.transpose(0, 1) if batch_first else sequence, *map(torch.cat, zip(*finals)))


# ONNX's operator, its attributes, and which of torch's gates comes where in its weights.
_ONNX_LAYERS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "rnn_tanh": ("RNN", {}, [0]),
    "rnn_relu": ("RNN", {}, [0]),
}


def _one_layer(name: str, sequence: Tensor, start: list[Tensor], weights: Sequence[Tensor]) -> list[Any]:
    op, attrs, gates = _ONNX_LAYERS[name]
    directions, batch, hidden = start[0].shape
    ordered = [torch.cat([weight.narrow(0, gate * hidden, hidden) for gate in gates]) for weight in weights]
    count = len(weights) // directions
    w, r, *biases = (torch.stack(ordered[part::count]) for part in range(count))
    attrs = {**attrs, "hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if name == "rnn_relu":
        attrs["activations"] = ["Relu"] * directions
    inputs = [sequence, w, r, torch.cat(biases, 1) if biases else None, None, *start]
    node = OnnxOp(op, inputs, attrs, outputs=1 + len(start))
    by_row = OnnxOp("Transpose", [node], {"perm": [0, 2, 1, 3]}) if directions == 2 else node
    output = OnnxOp("Reshape", [by_row, [len(sequence), batch, directions * hidden]])
    return [output, *map(node.output, range(1, node.outputs))]


def _projected_lstm(sequence: Tensor, start: list[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    count, results = len(weights) // len(start[0]), []
    for direction, (hidden, cell) in enumerate(zip(*start)):
        *gates, projection = weights[direction * count : (direction + 1) * count]
        order, outputs = -1 if direction else 1, []
        for step in sequence.unbind(0)[::order]:
            hidden, cell = lstm_cell(step, (hidden, cell), *gates)
            hidden = functional.linear(hidden, projection)
            outputs.append(hidden)
        results.append((torch.stack(outputs[::order]), hidden, cell))
    sequences, hiddens, cells = zip(*results)
    return torch.cat(sequences, -1), torch.stack(hiddens), torch.stack(cells)


REWRITES.update(
    rnn_tanh_cell=partial(_plain_cell, torch.tanh), rnn_relu_cell=partial(_plain_cell, torch.relu)
)
REWRITES.update({name: partial(_layers, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")})
