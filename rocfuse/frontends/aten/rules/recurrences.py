"""Stacks of LSTM, GRU and RNN layers. Each is a projection of its input and a recurrent op."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.aten.rules.operands import Rules
from rocfuse.frontends.vocabulary.operations import (
    along,
    cast,
    concat,
    gather,
    iota,
    narrow,
    reduce,
    reshape,
    transpose,
    where,
)
from rocfuse.frontends.vocabulary.ordering import search
from rocfuse.frontends.vocabulary.reductions import scan
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, apply_all, constant
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import possibly

_CELLS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "lstm": ("rocfuse.lstm", (0, 3, 1, 2), {}),
    "gru": ("rocfuse.gru", (1, 0, 2), {"linear_before_reset": True}),
    "rnn_tanh": ("rocfuse.rnn", (0,), {}),
    "rnn_relu": ("rocfuse.rnn", (0,), {"activations": "relu"}),
}
"""The op, the places of its gates among PyTorch's, and its attributes."""
_IDLE_LSTM = (-math.inf, 0, math.inf, 0)
"""These gates admit nothing and forget nothing, so the cell state stays as it is."""


class _Padded:
    """Sequences of one length, as rows in the order of time."""

    def __init__(self, steps: int, batch: int, directions: int) -> None:
        self.shape = steps, batch, directions

    def by_step(self, rows: Tensor, _idle: Tensor) -> Tensor:
        return reshape(rows, (*self.shape, rows.shape[1] // self.shape[2]))

    def as_rows(self, y: Tensor) -> Tensor:
        steps, directions, batch, hidden = y.shape
        return reshape(transpose(y, (0, 2, 1, 3)), (steps * batch, directions * hidden))

    def last(self, _y: Tensor, final: Tensor) -> Tensor:
        return final


class _Packed:
    """Sequences of several lengths, whose rows leave out those that have ended.

    The backward direction gets its sequences moved to the end of time. In both directions, the
    idle steps then follow the real ones, so the op needs no lengths and can be one launch.
    """

    def __init__(self, sizes: Tensor, count: int, batch: int, directions: int) -> None:
        steps, ends = sizes.size, scan("sum", sizes, 0)
        starts, row, direction = ends - sizes, iota(batch), iota(directions)
        lengths = reduce("sum", cast(row < along(sizes, 0, 2), DType.I64), [0], keep=False)
        lengths = along(lengths, 0, 2)
        delays = (lengths * -1 + steps) * direction

        def state_at(time: Tensor, row: Tensor) -> Tensor:
            return (time * directions + direction) * batch + along(row, 0, 2)

        element = along(iota(steps), 0, 3) - delays
        self._is_live = (element >= 0) & (element < lengths)
        self._sources = (gather(starts, element, 0) + along(row, 0, 2)) * directions + direction
        element = search(ends, iota(count), 0, inclusive=True)
        owner = iota(count) - gather(starts, element, 0)
        self._states = state_at(along(element, 0, 2) + gather(delays, owner, 0), owner)
        self._finals = state_at(where(direction > 0, delays, lengths - 1), row)

    def by_step(self, rows: Tensor, idle: Tensor) -> Tensor:
        rows = reshape(rows, (rows.shape[0] * self._sources.shape[2], idle.size))
        is_live = reshape(self._is_live, (*self._is_live.shape, 1))
        return where(is_live, gather(rows, self._sources, 0), idle)

    def as_rows(self, y: Tensor) -> Tensor:
        count, directions = self._states.shape
        return reshape(self._picked(y, self._states), (count, directions * y.shape[3]))

    def last(self, y: Tensor, _final: Tensor) -> Tensor:
        return transpose(self._picked(y, self._finals), (1, 0, 2))

    @staticmethod
    def _picked(y: Tensor, places: Tensor) -> Tensor:
        return gather(reshape(y, (math.prod(y.shape[:3]), y.shape[3])), places, 0)


def _recurrence(
    out: TensorType,
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: int,
    is_bidirectional: bool,
) -> list[Tensor]:
    """`x` is time-major. `weights` has two or four tensors for each direction of each layer."""
    require(possibly(x.size != 0), "has an empty input")
    (name, order, attributes), directions = _CELLS[cell], 1 + is_bidirectional
    (_, batch, hidden), count = states[0].shape, math.prod(x.shape[:-1])
    sequences: _Padded | _Packed
    if batch_sizes is None or batch == 1:
        sequences = _Padded(x.shape[0], batch, directions)
    else:
        sequences = _Packed(batch_sizes, count, batch, directions)
    idle = constant(np.repeat(_IDLE_LSTM if cell == "lstm" else [0] * len(order), hidden), x.dtype)
    each = len(weights) // (layers * directions)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return concat([narrow(x, 0, gate * hidden, hidden) for x in parts for gate in order], 0)

    rows, finals = reshape(x, (count, x.shape[-1])), []
    for first in range(0, layers * directions, directions):
        own = weights[first * each : (first + directions) * each]
        of_input, of_state, *biases = (joined(own[n::each]) for n in range(each))
        projected = apply("hip.gemm", rows, of_input, *biases[:1], transB=1)
        y, h, *c = apply_all(
            name,
            sequences.by_step(projected, idle),
            reshape(of_state, (directions, idle.size, hidden)),
            reshape(biases[1], (directions, idle.size)) if biases else None,
            None,
            *(narrow(state, 0, first, directions) for state in states),
            *[None] * (cell == "lstm"),
            direction="bidirectional" if is_bidirectional else "forward",
            **attributes,
        )
        rows = sequences.as_rows(y)
        finals.append((sequences.last(y, h), *c))
    return [reshape(rows, out.shape), *(concat(state, 0) for state in zip(*finals))]


RULES: Rules = {"recurrence": _recurrence}
