"""LSTM, GRU and RNN.

Worst-case bounds would grow at every step until they said nothing, even where the real recurrence
forgets its errors. So each step is bounded alone, and how far those errors carry is measured: some
copies of the state are pushed by the whole of their bound, in random directions, at every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rocfuse.checking.reference.ball import Ball, distance
from rocfuse.checking.reference.rule import Outcome, ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array

_PUSHED_COPIES = 4
_MARGIN = 4
"""A kernel's state may stray this many times as far as the furthest unit of any copy."""

_FUNCTIONS: dict[str, Callable[..., Ball]] = {
    "sigmoid": lambda x: x.through(lambda v: np.exp(-np.logaddexp(0, -v))),
    "tanh": lambda x: x.through(np.tanh),
    "relu": lambda x: x.through(lambda v: np.maximum(v, 0)),
    "softplus": lambda x: x.through(lambda v: np.logaddexp(0, v)),
    "softsign": lambda x: x.through(lambda v: v / (1 + np.abs(v))),
    "leaky_relu": lambda x, a: _bent(x, lambda v: v * a),
    "thresholded_relu": lambda x, a: x.through(lambda v: np.where(v <= a, 0, v)),
    "elu": lambda x, a: _bent(x, lambda v: np.expm1(v) * a),
    "affine": lambda x, a, b: x * a + b,
    "scaled_tanh": lambda x, a, b: (x * b).through(np.tanh) * a,
    "hard_sigmoid": lambda x, a, b: (x * a + b).through(lambda v: np.clip(v, 0, 1)),
}


def _bent(x: Ball, negative: Callable[[Array], Array]) -> Ball:
    return x.through(lambda v: np.maximum(v, 0)) + x.through(lambda v: negative(np.minimum(v, 0)))


def _part(x: Ball, *place: int | slice) -> Ball:
    return x.moved(lambda array: array[place])


def _block(x: Ball, number: int, hidden: int) -> Ball:
    return x.moved(lambda array: array[..., number * hidden : (number + 1) * hidden])


@dataclass(frozen=True)
class _Layer:
    """One direction of an op."""

    node: ReferenceNode
    functions: Sequence[Callable[[Ball], Ball]]
    transposed_weights: Ball
    bias: Ball | None
    peepholes: Ball | None

    def block(self, x: Ball, gate: int) -> Ball:
        return _block(x, gate, self.transposed_weights.shape[0])

    def recurrent(self, h: Ball, gate: int) -> Ball:
        product = h.contracted(self.block(self.transposed_weights, gate), np.matmul, h.shape[-1])
        return product if self.bias is None else product + self.block(self.bias, gate)

    def activated(self, function: int, total: Ball) -> Ball:
        limit = self.node["clip"]
        return self.functions[function](total.through(lambda v: np.clip(v, -limit, limit), 0))

    def gate(self, function: int, gate: int, x: Ball, h: Ball, c: Ball | None = None) -> Ball:
        total = self.block(x, gate) + self.recurrent(h, gate)
        if c is not None and self.peepholes is not None:
            total += self.block(self.peepholes, gate) * c
        return self.activated(function, total)


def _lstm(layer: _Layer, x: Ball, h: Ball, c: Ball) -> list[Ball]:
    admitted = layer.gate(0, 0, x, h, c)
    kept = -admitted + 1.0 if layer.node["input_forget"] else layer.gate(0, 2, x, h, c)
    c = kept * c + admitted * layer.gate(1, 3, x, h)
    return [layer.gate(0, 1, x, h, c) * layer.functions[2](c), c]


def _gru(layer: _Layer, x: Ball, h: Ball) -> list[Ball]:
    update, reset = layer.gate(0, 0, x, h), layer.gate(0, 1, x, h)
    if layer.node["linear_before_reset"]:
        candidate = layer.activated(1, layer.block(x, 2) + reset * layer.recurrent(h, 2))
    else:
        candidate = layer.gate(1, 2, x, reset * h)
    return [(-update + 1.0) * candidate + update * h]


def _rnn(layer: _Layer, x: Ball, h: Ball) -> list[Ball]:
    return [layer.gate(0, 0, x, h)]


def _walk(
    step: Callable[..., list[Ball]], x: Ball, states: list[Ball], lengths: Array, backward: bool
) -> list[Ball]:
    """Return the hidden state at every time, and the final states. Copy 0 is not perturbed."""
    random, precision = np.random.default_rng(0), x.precision
    shape = (1 + _PUSHED_COPIES, *states[0].shape)
    carried = [state.moved(lambda array: np.broadcast_to(array, shape)) for state in states]
    outputs, finals = np.zeros((2, x.shape[0], *shape[1:])), np.zeros((len(states), 2, *shape[1:]))
    for time in range(x.shape[0])[:: -1 if backward else 1]:
        is_live = (time < lengths)[:, None]
        for number, state in enumerate(step(_part(x, time), *carried)):
            pushes = random.choice([-1.0, 1.0], shape) * state.error[0]
            pushes[0] = 0
            copies = np.where(is_live, state.value + pushes, carried[number].value)
            carried[number] = Ball(copies, np.where(is_live, 0, carried[number].error), precision)
            strayed = distance(copies, copies[0]).max((0, 2))[:, None]
            found = np.stack([copies[0], np.broadcast_to(_MARGIN * strayed, shape[1:])])
            finals[number] = np.where(is_live, found, finals[number])
        outputs[:, time] = np.where(is_live, finals[0], 0)
    return [Ball(value, error, precision) for value, error in (outputs, *finals)]


def _activation(text: str) -> Callable[[Ball], Ball]:
    name, _, numbers = text.strip().removesuffix(")").partition("(")
    return lambda x: _FUNCTIONS[name](x, *map(float, numbers.split()))


def _recurrence(
    cell: Callable[..., list[Ball]],
    node: ReferenceNode,
    projected: Ball,
    weights: Ball,
    bias: Ball | None,
    lengths: Array | None,
    *rest: Ball | None,
) -> tuple[Outcome, ...]:
    """`rest` are the initial states, and then an LSTM's peepholes."""
    steps, batch, directions, _ = projected.shape
    initial, peepholes = rest[:2], rest[2] if cell is _lstm else None
    zeros = np.zeros((batch, weights.shape[2]))
    zero = Ball(zeros, zeros, node.precision)
    listed = [_activation(text) for text in node["activations"].split(",")]
    count = {_lstm: 3, _gru: 2, _rnn: 1}[cell]
    walks = []
    for direction in range(directions):
        functions = listed[-count:] if direction else listed[:count]
        own_bias, own_peepholes = (x and _part(x, direction) for x in (bias, peepholes))
        transposed = _part(weights, direction).moved(np.transpose)
        walk = _walk(
            partial(cell, _Layer(node, functions, transposed, own_bias, own_peepholes)),
            _part(projected, slice(None), slice(None), direction),
            [_part(state, direction) if state else zero for state in initial],
            np.full(batch, steps) if lengths is None else lengths,
            backward=direction == 1 or node["direction"] == "reverse",
        )
        walks.append(walk)
    return tuple(_stacked(parts) for parts in zip(*walks))


def _stacked(directions: Sequence[Ball]) -> Ball:
    values, errors = [x.value for x in directions], [x.error for x in directions]
    return Ball(np.stack(values, -3), np.stack(errors, -3), directions[0].precision)


RULES = {
    "rocfuse.lstm": ReferenceRule(partial(_recurrence, _lstm)),
    "rocfuse.gru": ReferenceRule(partial(_recurrence, _gru)),
    "rocfuse.rnn": ReferenceRule(partial(_recurrence, _rnn)),
}
