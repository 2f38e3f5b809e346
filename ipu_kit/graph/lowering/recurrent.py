"""LSTM, GRU and RNN. PopART's own run forwards only, with default settings; anything else is unrolled."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Callable

import numpy as np

from ipu_kit.graph.dtypes import INT32
from ipu_kit.graph.lowering.rules import Site, choice, rule
from ipu_kit.graph.lowering.shaping import pieces
from ipu_kit.graph.lowering.value import Value, concat, stack

Activation = Callable[[Value], Value]

_DEFAULT_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Each with the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
    "elu": (lambda alpha, x: x.op("Elu", alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda alpha, beta, x: x.op("HardSigmoid", alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda alpha, x: x.op("LeakyRelu", alpha=alpha), (0.01,)),
    "relu": (lambda x: x.op("Relu"), ()),
    "scaledtanh": (lambda alpha, beta, x: (x * beta).op("Tanh") * alpha, (1.0, 1.0)),
    "sigmoid": (lambda x: x.op("Sigmoid"), ()),
    "softplus": (lambda x: x.op("Softplus"), ()),
    "softsign": (lambda x: x.op("Softsign"), ()),
    "tanh": (lambda x: x.op("Tanh"), ()),
    "thresholdedrelu": (lambda alpha, x: x.op("ThresholdedRelu", alpha=alpha), (1.0,)),
}


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrence. A step takes that step's projected input and the states."""

    recurrence: Value  # [hidden, gates * hidden]
    bias: Value
    peepholes: Value | None
    activations: Sequence[Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def gate(self, index: int, x: Value) -> Value:
        return self.activations[index](x if self.clip is None else x.clip(-self.clip, self.clip))

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.gate(0, x + h @ self.recurrence + self.bias)]

    def gru(self, x: Value, h: Value) -> list[Value]:
        sizes = [h.shape[1]] * 3
        (xz, xr, xn), (hz, hr, hn) = pieces(x, 1, sizes), pieces(h @ self.recurrence + self.bias, 1, sizes)
        update, reset = self.gate(0, xz + hz), self.gate(0, xr + hr)
        if self.linear_before_reset:
            hn = reset * hn
        else:
            hn = (reset * h) @ pieces(self.recurrence, 1, sizes)[2] + pieces(self.bias, 0, sizes)[2]
        return [(1 - update) * self.gate(1, xn + hn) + update * h]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        i, o, f, new = pieces(x + h @ self.recurrence + self.bias, 1, [h.shape[1]] * 4)
        peep = pieces(self.peepholes, 0, [h.shape[1]] * 3) if self.peepholes else None
        i = self.gate(0, i + peep[0] * c if peep else i)
        f = 1 - i if self.input_forget else self.gate(0, f + peep[2] * c if peep else f)
        c = f * c + i * self.gate(1, new)
        return [self.gate(0, o + peep[1] * c if peep else o) * self.activations[2](c), c]


@rule(
    "GRU", "LSTM", "RNN", note="unrolled if it has sequence lengths, peepholes, `clip` or other activations"
)
def recurrent(
    site: Site,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    choice("direction", direction, ("forward", "reverse", "bidirectional"))
    hidden, defaults = r.shape[2], _DEFAULT_ACTIVATIONS[site.op]
    choice("hidden_size", hidden_size or hidden, (hidden,))
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    x = x.move_axis(layout, 0)
    given = [initial_h, initial_c][: 2 if site.op == "LSTM" else 1]
    initial = [
        s.move_axis(layout, 0) if s else x.full([len(backwards), x.shape[1], hidden], 0) for s in given
    ]
    b = b or x.full([len(backwards), 2 * w.shape[1]], 0)
    if lengths and lengths.array is not None and np.all(lengths.array == x.shape[0]):
        lengths = None
    names = [name.lower() for name in activations] or defaults * len(backwards)
    native = set(names) == set(defaults) and names == defaults * (len(names) // len(defaults))
    native = native and not (lengths or peepholes or clip is not None or input_forget)
    functions = _activations(names, activation_alpha, activation_beta)
    runs = []
    for index, backward in enumerate(backwards):
        own_w, own_r, own_b, *states = (part.slice(0, index, index + 1) for part in (w, r, b, *initial))
        if native:
            attrs = {"hidden_size": hidden, "linear_before_reset": linear_before_reset or None}
            inputs = (own_w, own_r, own_b, None, *states)
            y, last, *cells = (x.flip(0) if backward else x).multi_op(
                site.op, 1 + len(states), *inputs, **attrs
            )
            # PopART needs a gradient for the sequence, so the last state is read from that.
            last = y.pick(0, y.shape[0] - 1) if site.training else last
            runs.append([y.flip(0) if backward else y, last, *cells])
            continue
        input_bias, bias = pieces(own_b.squeeze(0), 0, [w.shape[1]] * 2)
        own = [next(functions) for _ in defaults]
        peep = peepholes.pick(0, index) if peepholes else None
        cell = _Cell(
            own_r.squeeze(0).transpose([1, 0]), bias, peep, own, clip, input_forget, linear_before_reset
        )
        projected = x @ own_w.squeeze(0).transpose([1, 0]) + input_bias
        runs.append(_unroll(getattr(cell, site.op.lower()), projected, states, lengths, backward))
    y, *finals = (concat(parts, 0 if index else 1) for index, parts in enumerate(zip(*runs)))
    return y.move_axis(2, 0) if layout else y, *(state.move_axis(0, layout) for state in finals)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Those that take an alpha or a beta use up the given ones in order."""
    supplies = iter(alphas), iter(betas)
    for name in names:
        choice("activations", name, tuple(_ACTIVATIONS))
        function, defaults = _ACTIVATIONS[name]
        yield functools.partial(function, *map(next, supplies, defaults))


def _unroll(
    step: Callable[..., list[Value]], x: Value, states: list[Value], lengths: Value | None, backward: bool
) -> list[Value]:
    states = [state.squeeze(0) for state in states]
    outputs = {}
    for time in range(x.shape[0])[:: -1 if backward else 1]:
        new = step(x.pick(0, time), *states)
        running = lengths.cast(INT32).unsqueeze(1) > time if lengths else None
        outputs[time] = running.where(new[0], 0) if running else new[0]
        states = [running.where(after, before) for after, before in zip(new, states)] if running else new
    y = stack([outputs[time] for time in sorted(outputs)], 0)
    return [y.unsqueeze(1), *(state.unsqueeze(0) for state in states)]
