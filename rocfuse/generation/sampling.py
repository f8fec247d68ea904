"""Choosing the next token on the GPU."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from onnx import TensorProto

from rocfuse.generation.nodes import Nodes
from rocfuse.support.errors import Error

TEMPERATURE, TOP_P = "rocfuse.temperature", "rocfuse.top_p"
_COLDEST = 1e-20
"""A lower temperature would choose alike, but its logits could overflow."""


@dataclass(frozen=True)
class Sampling:
    """Divide the logits by `temperature`, keep the `top_k` likeliest tokens, and draw from the
    fewest of those that have `top_p` of their probability. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise Error(f"the temperature must be a number from 0 up, not {self.temperature!r}")
        if not (self.top_k is None or (isinstance(self.top_k, Integral) and self.top_k >= 1)):
            raise Error(f"top-k must be an integer from 1 up, not {self.top_k!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise Error(f"top-p must be above 0 and at most 1, not {self.top_p!r}")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def inputs(self) -> dict[str, float]:
        """These are inputs of the model, so that other values need no new compile."""
        if self.is_greedy:
            return {}
        nucleus = {TOP_P: self.top_p} if self.top_p < 1 else {}
        return {TEMPERATURE: max(self.temperature, _COLDEST), **nucleus}

    def choose(self, add: Nodes, logits: str) -> str:
        """Add the nodes that take logits of [rows, vocabulary] to tokens of [rows, 1].

        The largest score plus Gumbel noise is a draw from the scores' softmax, with no sum.
        """
        if self.is_greedy:
            return add("ArgMax", logits, axis=1)
        # What is computed from an f64 input stays in f32 under `dtype="f16"`.
        given = {x: _in_f32(add, add.input(x, TensorProto.DOUBLE, ())) for x in self.inputs}
        order = None
        if self.top_k is not None or TOP_P in given:
            count = add("Gather", add("Shape", logits), [1])
            if self.top_k is not None:
                count = add("Min", count, [min(self.top_k, 2**62)])
            logits, order = add.several("TopK", [logits, count], ["", ""], axis=1)
        scores = add("Div", _in_f32(add, logits), given[TEMPERATURE])
        uniform = add("RandomUniformLike", scores)
        noisy = add("Sub", scores, add("Log", add("Neg", add("Log", uniform))))
        if TOP_P in given:
            never = add("Log", _in_f32(add, 0))
            noisy = add("Where", _in_nucleus(add, scores, given[TOP_P]), noisy, never)
        best = add("ArgMax", noisy, axis=1)
        return best if order is None else add("GatherElements", order, best, axis=1)


def _in_f32(add: Nodes, x: str | int) -> str:
    return add("Cast", x, to=TensorProto.FLOAT)


def _in_nucleus(add: Nodes, scores: str, top_p: str) -> str:
    """Whether the tokens before each have less than `top_p` in all. Scores are sorted."""
    weights = add("Exp", add("Sub", scores, add("Slice", scores, [0], [1], [1])))
    totals = add("CumSum", weights, 1)
    limit = add("Mul", add("Slice", totals, [-1], [2**62], [1]), top_p)
    return add("Less", add("Sub", totals, weights), limit)
