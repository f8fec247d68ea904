"""Calls of the recurrent ops that reach both of their paths, and every input and attribute."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocfuse.checking.selftest.data import Data
from rocfuse.dialects.ops.recurrences import DIRECTIONS
from rocfuse.elements.recurrence import GATES, CellKind
from rocfuse.types.datatypes import Array

Call = tuple[list[Array | None], dict[str, Any]]


def call(
    d: Data, cell: CellKind, steps: int, batch: int, hidden: int, given: str = "", **attributes: Any
) -> Call:
    """`given` names the optional inputs. Weights are scaled as a trained model's would be."""
    directions, gates = DIRECTIONS[attributes.get("direction", "forward")], GATES[cell] * hidden
    weights = d(directions, gates, hidden).astype(float) * hidden**-0.5
    optional = {
        "bias": d(directions, gates),
        "lengths": np.resize(np.array([steps - 1, 0, steps + 1, 1, steps], np.int32), batch),
        "h": d(directions, batch, hidden),
    }
    if cell == "lstm":
        optional |= {"c": d(directions, batch, hidden), "peepholes": d(directions, 3 * hidden)}
    inputs = [d(steps, batch, directions, gates), weights.astype(d.dtype.numpy)]
    chosen = (array if name in given.split() else None for name, array in optional.items())
    return [*inputs, *chosen], {"results": 3 if cell == "lstm" else 2, **attributes}


def lstms(d: Data) -> Iterator[Call]:
    yield call(d, "lstm", 4, 3, 70, "bias h c", direction="bidirectional")
    yield call(d, "lstm", 3, 1, 5, "lengths c", direction="reverse", clip=0.7, input_forget=True)
    functions = "hard_sigmoid(0.3 0.4),softsign,elu(0.8),sigmoid,scaled_tanh(1.5 0.6),softplus"
    others = {"direction": "bidirectional", "activations": functions}
    yield call(d, "lstm", 3, 5, 9, "bias lengths h c peepholes", **others)


def grus(d: Data) -> Iterator[Call]:
    yield call(d, "gru", 3, 2, 67, "bias h", direction="reverse")
    yield call(d, "gru", 4, 3, 6, "bias", direction="bidirectional", linear_before_reset=True)
    yield call(d, "gru", 3, 3, 7, "lengths h", activations="sigmoid,leaky_relu(0.1)")


def rnns(d: Data) -> Iterator[Call]:
    yield call(d, "rnn", 5, 2, 1, "bias h", direction="bidirectional")
    yield call(d, "rnn", 2, 9, 18, "h", activations="relu")
    functions = "thresholded_relu(0.2),affine(0.5 0.1)"
    yield call(d, "rnn", 1, 1, 4, "bias h", direction="bidirectional", activations=functions)
