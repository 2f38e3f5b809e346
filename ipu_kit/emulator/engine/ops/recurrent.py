"""RNN, GRU and LSTM. Sequences are [time, batch, features]."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, graphcore_op, onnx_op
from ipu_kit.emulator.engine.model import TensorType

State = Tuple[Tensor, ...]  # the hidden state comes first
Cell = Callable[[Tensor, State], State]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Relu": torch.relu,
    "Gelu": partial(functional.gelu, approximate="tanh"),
    "Swish": functional.silu,
    "Softmax": partial(torch.softmax, dim=-1),
    "SoftmaxStable": partial(torch.softmax, dim=-1),
}


def _unroll(cell: Cell, inputs: Tensor, state: State, lengths: Tensor | None = None) -> tuple[Tensor, State]:
    """Every hidden state, and the last state. Past a row's length the first is zero and the second is held."""
    hidden = []
    for time, x in enumerate(inputs):
        new = cell(x, state)
        if lengths is None:
            hidden.append(new[0])
        else:
            live = (time < lengths).unsqueeze(-1)
            hidden.append(new[0] * live)
            new = tuple(torch.where(live, now, before) for now, before in zip(new, state))
        state = new
    return torch.stack(hidden), state


def _activations(call: Call, defaults: Sequence[str]) -> list[Callable[[Tensor], Tensor]]:
    given = call.attribute("activations", [])
    call.require(len(given) <= len(defaults), f"PopART takes at most {len(defaults)} activation(s): {given}")
    call.require(len(set(given[1:])) <= 1, f"the second and third activations must be the same: {given}")
    call.require(set(given) <= set(_ACTIVATIONS), f"PopART takes only the activations {list(_ACTIVATIONS)}")
    return [_ACTIVATIONS[name] for name in (*given, *defaults[len(given) :])]


def _check_shapes(call: Call, shapes: dict[int, tuple[int, ...]]) -> None:
    for index, shape in shapes.items():
        if call.has(index):
            call.require(
                call.input(index).shape == shape, f"input {index} is {call.input(index)}, not {list(shape)}"
            )


def _onnx_types(call: Call, gates: int) -> tuple[TensorType, TensorType]:
    """Check what the three operators share. Returns the types of all the hidden states, and of the last."""
    call.forbid("activation_alpha", "activation_beta", "clip")
    call.choice("input_forget", [0], 0)
    x, _, recurrence = call.float_input(0), call.input(1), call.input(2)
    call.require(x.rank == recurrence.rank == 3, f"{x} and {recurrence} must have rank 3")
    (steps, batch, features), hidden = x.shape, recurrence.shape[2]
    call.choice("hidden_size", [hidden], hidden)
    rows, state = (1, gates * hidden), (1, batch, hidden)
    shapes = {1: (*rows, features), 2: (*rows, hidden), 3: (1, 2 * rows[1]), 5: state, 6: state}
    _check_shapes(call, shapes)
    return x.with_shape((steps, *state)), x.with_shape(state)


def _or_zeros(tensor: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape) if tensor is None else tensor


def _bias(both: Tensor | None, w: Tensor) -> Tensor:
    return _or_zeros(both, w, 2, w.shape[1]).reshape(2, -1).sum(0)


def _padded(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    return [*inputs, *[None] * count][:count]


@onnx_op("RNN")
def rnn(call: Call) -> Kernel:
    """PopART ignores the sequence lengths, here and in GRU."""
    call.choice("direction", ["forward"], "forward")
    call.require(call.attribute("activations", None) != [], "the list of activations is empty")
    (activation,), (full, last) = _activations(call, ["Tanh"]), _onnx_types(call, 1)

    def run(x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> tuple[Tensor, Tensor]:
        bias, _, initial = _padded(optional, 3)
        hidden, state = _unroll(
            lambda x, state: (activation(torch.addmm(x, state[0], r[0].t())),),
            functional.linear(x, w[0], _bias(bias, w)),
            (_or_zeros(initial, x, *last.shape)[0],),
        )
        return hidden.unsqueeze(1), state[0].unsqueeze(0)

    return Kernel(run, [full, last])


def _gru_cell(r: Tensor, bias: Tensor, linear_before_reset: bool, x: Tensor, state: State) -> State:
    hidden, gates = state[0], 2 * r.shape[1]
    update, reset = torch.sigmoid(x[:, :gates] + functional.linear(hidden, r[:gates], bias[:gates])).chunk(
        2, -1
    )
    if linear_before_reset:
        recalled = reset * functional.linear(hidden, r[gates:], bias[gates:])
    else:
        recalled = functional.linear(reset * hidden, r[gates:], bias[gates:])
    return (torch.lerp(torch.tanh(x[:, gates:] + recalled), hidden, update),)


@onnx_op("GRU")
def gru(call: Call) -> Kernel:
    """PopART calls the reverse direction "backward", and leaves its outputs in the order they were made."""
    call.forbid("activations")
    direction, (full, last) = call.attribute("direction", "forward"), _onnx_types(call, 3)
    linear_before_reset = bool(call.attribute("linear_before_reset", 0))

    def run(x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> tuple[Tensor, Tensor]:
        bias, _, initial = _padded(optional, 3)
        input_bias, hidden_bias = _or_zeros(bias, x, 2, w.shape[1]).reshape(2, -1)
        hidden, _last = _unroll(
            partial(_gru_cell, r[0], hidden_bias, linear_before_reset),
            functional.linear(x.flip(0) if direction == "backward" else x, w[0], input_bias),
            (_or_zeros(initial, x, *last.shape)[0],),
        )
        return hidden.unsqueeze(1), hidden[-1:]

    known = direction in ("forward", "backward")
    return Kernel(run, [full, last], device_refusal="" if known else f"PopART has no direction '{direction}'")


def _lstm(call: Call, order: str) -> Callable[..., tuple[Tensor, State]]:
    """`order` spells the order of the gates in the weights, which are W, R and the bias."""
    gate, squash, _ = _activations(call, ["Sigmoid", "Tanh", "Tanh"])
    torch_order = [order.index(name) for name in "ifco"]
    standard = gate is torch.sigmoid and squash is torch.tanh

    def cell(r: Tensor, x: Tensor, state: State) -> State:
        write, keep, candidate, read = torch.addmm(x, state[0], r.t()).chunk(4, -1)
        memory = gate(keep) * state[1] + gate(write) * squash(candidate)
        return gate(read) * squash(memory), memory

    def run(
        x: Tensor, weights: Sequence[Tensor], state: State, lengths: Tensor | None
    ) -> tuple[Tensor, State]:
        w, r, bias = (each.unflatten(0, (4, -1))[torch_order].flatten(0, 1).contiguous() for each in weights)
        if not standard or (lengths is not None and (lengths < len(x)).any()):
            return _unroll(partial(cell, r), functional.linear(x, w, bias), state, lengths)
        initial, parameters = [each.unsqueeze(0) for each in state], [w, r, bias, torch.zeros_like(bias)]
        hidden, *final = torch.lstm(x, initial, parameters, True, 1, 0.0, call.training, False, False)
        return hidden, tuple(each[0] for each in final)

    return run


@onnx_op("LSTM")
def lstm(call: Call) -> Kernel:
    call.choice("direction", ["forward"], "forward")
    call.require(not call.has(7), "PopART has no peephole connections")
    recur, (full, last) = _lstm(call, "iofc"), _onnx_types(call, 4)
    _check_shapes(call, {4: last.shape[1:2]})

    def run(x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> tuple[Tensor, ...]:
        bias, lengths, *initial = _padded(optional, 4)
        state = tuple(_or_zeros(each, x, *last.shape)[0] for each in initial)
        hidden, state = recur(x, [w[0], r[0], _bias(bias, w)], state, lengths)
        return hidden.unsqueeze(1), hidden[-1:], state[1].unsqueeze(0)

    return Kernel(run, [full, last, last])


@graphcore_op("LSTM")
def packed_lstm(call: Call) -> Kernel:
    """The weights are [gate, features + hidden, hidden], and the initial state is [hidden, cell]."""
    x, weights = call.float_input(0), call.input(1)
    call.require(x.rank == weights.rank == 3, f"{x} and {weights} must have rank 3")
    (steps, batch, features), size = x.shape, weights.shape[2]
    _check_shapes(call, {1: (4, features + size, size), 2: (4, size), 3: (2, batch, size), 4: (batch,)})
    recur, every_step = _lstm(call, "fico"), call.attribute("output_full_sequence", 1)

    def run(x: Tensor, weights: Tensor, *optional: Tensor | None) -> tuple[Tensor, Tensor]:
        bias, initial, lengths = _padded(optional, 3)
        w, r = weights.transpose(1, 2).flatten(0, 1).split([features, size], 1)
        state = tuple(_or_zeros(initial, x, 2, batch, size))
        hidden, state = recur(x, [w, r, _or_zeros(bias, x, 4, size).flatten()], state, lengths)
        return hidden if every_step else state[0], state[1]

    last = x.with_shape((batch, size))
    return Kernel(run, [x.with_shape((steps, batch, size)) if every_step else last, last])
