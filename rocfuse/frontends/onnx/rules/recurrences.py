"""LSTM, GRU and RNN: one matrix product projects the whole input, and a recurrent op follows."""

import math
from typing import Any

import numpy as np

from rocfuse.dialects.ops.recurrences import DIRECTIONS
from rocfuse.dialects.ops.rules import require, require_equal, spell
from rocfuse.elements.gate_functions import GateFunction
from rocfuse.elements.recurrence import GATES, CellKind
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary.operations import expand, narrow, pad, reshape, transpose
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, apply_all

_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "sigmoid": ("sigmoid", ()),
    "tanh": ("tanh", ()),
    "relu": ("relu", ()),
    "softplus": ("softplus", ()),
    "softsign": ("softsign", ()),
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)),
    "elu": ("elu", (1.0,)),
    "affine": ("affine", (1.0, 0.0)),
    "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
}
"""Our name for each, and the alpha and beta that it takes, as in the ONNX op of its name."""
_SPREADING = ("hip.expand", "hip.tile", "tensor.reshape")


def _recurrence(node: Node, cell: CellKind, **attributes: Any) -> list[Tensor]:
    is_batch_first = node.get("layout", 0) == 1

    def time_first(x: Tensor) -> Tensor:
        require(x.rank == 3, f"needs a tensor of rank 3, not {x.type}")
        return transpose(x, (1, 0, 2)) if is_batch_first else x

    x, weights = time_first(node.x), node.input(2)
    require(weights.rank == 3, f"needs a tensor of rank 3 for 'R', not {weights.type}")
    (steps, batch, _), hidden = x.shape, weights.shape[2]
    require(node.get("hidden_size", hidden) == hidden, f"has a hidden_size unlike {weights.type}")
    directions = DIRECTIONS[node["direction"]]
    states = [time_first(node.input(n)) if node.has(n) else None for n in (5, 6)]
    states = states if cell == "lstm" else states[:1]

    length, lengths = _lengths(node, steps, batch)
    projected, bias = _projected(node, narrow(x, 0, 0, length), GATES[cell] * hidden)
    if projected.size == 0:
        shapes = [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * len(states)]
        y, *finals = (expand(x.like(0), shape) for shape in shapes)
    else:
        y, *finals = apply_all(
            f"rocfuse.{cell}",
            *(projected, weights, bias, lengths, *states),
            *([node.optional(7)] if cell == "lstm" else []),
            direction=node["direction"],
            clip=node.get("clip", math.inf),
            **_activations(node, directions),
            **attributes,
        )
        y = pad(y, 0, 0, steps - length)
    return [transpose(y, (2, 0, 1, 3)) if is_batch_first else y, *map(time_first, finals)]


def _lengths(node: Node, steps: int, batch: int) -> tuple[int, Tensor | None]:
    """Return the number of steps, and the lengths unless all are known to equal it."""
    if (given := node.optional(4)) is None:
        return steps, None
    complaint = f"needs {batch} for 'sequence_lens', not {spell(given.shape)}"
    require_equal((batch,), given.shape, complaint)
    if _is_all(given, steps):
        return steps, None
    if given.known is None or batch == 0 or not node.is_certain:
        return steps, given
    lengths = np.unique(given.known).tolist()
    for is_inside in (lengths[0] >= 0, lengths[-1] <= steps):
        require(is_inside, f"has sequence_lens outside 0 to {steps}")
    return lengths[-1], given if len(lengths) > 1 else None


def _is_all(x: Tensor, extent: int) -> bool:
    """Whether every element is `extent`. Exporters often fill the lengths from a shape."""
    while x.elements is None and x.step is not None and x.step.name in _SPREADING:
        x = x.operands[0]
    return x.expressions is not None and set(x.expressions.flat) == {extent}


def _projected(node: Node, x: Tensor, gates: int) -> tuple[Tensor, Tensor | None]:
    """The input's part of every gate, in both directions, and the bias of the state's part."""
    (steps, batch, size), directions = x.shape, DIRECTIONS[node["direction"]]
    w, b = node.input(1), node.optional(3)
    for name, given, shape in ("W", w, (gates, size)), ("B", b, (2 * gates,)):
        if given is not None:
            wanted = (directions, *shape)
            complaint = f"needs {spell(wanted)} for '{name}', not {spell(given.shape)}"
            require_equal(given.shape, wanted, complaint)
    rows, columns = reshape(x, (steps * batch, size)), reshape(w, (directions * gates, size))
    offset = None if b is None else reshape(narrow(b, 1, 0, gates), (directions * gates,))
    product = apply("hip.gemm", rows, columns, offset, transB=1)
    bias = None if b is None else narrow(b, 1, gates, gates)
    return reshape(product, (steps, batch, directions, gates)), bias


def _activations(node: Node, directions: int) -> dict[str, str]:
    """Alphas and betas are dealt out in order, each to the next function that takes one."""
    names = [name.decode(errors="replace") for name in node.get("activations", ())]
    if node.op_type == "RNN":
        del names[directions:]  # its default names two, whatever the direction
    supplies = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))
    functions = []
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"has the unknown activation '{name}'")
        ours, defaults = _ACTIVATIONS[name.lower()]
        numbers = (float(next(supply, default)) for supply, default in zip(supplies, defaults))
        functions.append(GateFunction(ours, tuple(numbers)))
    return {"activations": ",".join(map(str, functions))} if functions else {}


def lstm(node: Node) -> list[Tensor]:
    return _recurrence(node, "lstm", input_forget=bool(node["input_forget"]))


def _gru(node: Node) -> list[Tensor]:
    return _recurrence(node, "gru", linear_before_reset=bool(node.get("linear_before_reset")))


_CHOICES = {"direction": tuple(DIRECTIONS), "layout": (0, 1)}

RULES: Rules = {
    "LSTM": Rule(lstm, _CHOICES),
    "GRU": Rule(_gru, _CHOICES),
    "RNN": Rule(lambda node: _recurrence(node, "rnn"), _CHOICES),
}
