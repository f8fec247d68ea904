"""Choosing the next token on the GPU."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from onnx import TensorProto

from rocfuse.generation.nodes import Nodes
from rocfuse.support.errors import Error

TEMPERATURE, TOP_P = "rocfuse.temperature", "rocfuse.top_p"
_LEAST = 1e-20
"""A lower temperature or top-p would choose alike, but could leave the range of f32."""
_HOPELESS = -100.0
"""A score this far below the best cannot win with any noise."""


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
        nucleus = {TOP_P: max(self.top_p, _LEAST)} if self.top_p < 1 else {}
        return {TEMPERATURE: max(self.temperature, _LEAST), **nucleus}

    def choose(self, add: Nodes, logits: str) -> str:
        """Add the nodes that take logits of [rows, vocabulary] to tokens of [rows, 1].

        The largest score plus Gumbel noise is a draw from the scores' softmax, with no sum.
        """
        if self.is_greedy:
            return add("ArgMax", logits, axis=1)
        # What is computed from an f64 input stays in f32 under `dtype="f16"`.
        given = {x: _in_f32(add, add.input(x, TensorProto.DOUBLE, ())) for x in self.inputs}
        if self.top_k is None and TOP_P not in given:
            scores = add("Div", _in_f32(add, logits), given[TEMPERATURE])
            return add("ArgMax", _with_noise(add, scores), axis=1)
        vocabulary = add("Gather", add("Shape", logits), [1])
        count = add("Min", vocabulary, [min(self.top_k or 2**62, 2**62)])
        logits, tokens = add.several("TopK", [logits, count], ["", ""], axis=1)
        scores = add("Div", _in_f32(add, logits), given[TEMPERATURE])
        scores = add("Sub", scores, add("Slice", scores, [0], [1], [1]))
        # A key has the score in its high digits and the token in its low ones. The largest thus
        # names its token, which saves the launch that would look that up.
        digits = add("Mul", add("Max", _with_noise(add, scores), _HOPELESS), 2.0**24)
        keys = add("Add", add("Mul", add("Cast", digits, to=TensorProto.INT64), vocabulary), tokens)
        if TOP_P in given:
            keys = add("Where", _in_nucleus(add, scores, given[TOP_P]), keys, -(2**62))
        return add("Mod", add.reduce("ReduceMax", keys, [1]), vocabulary)


def _in_f32(add: Nodes, x: str) -> str:
    return add("Cast", x, to=TensorProto.FLOAT)


def _with_noise(add: Nodes, scores: str) -> str:
    """The noise is finite, so a token that is certain always wins."""
    uniform = add("Max", add("RandomUniformLike", scores), 2.0**-25)
    return add("Sub", scores, add("Log", add("Neg", add("Log", uniform))))


def _in_nucleus(add: Nodes, scores: str, top_p: str) -> str:
    """Whether the tokens before each have less than `top_p` in all. Scores fall from 0."""
    weights = add("Exp", scores)
    totals = add("CumSum", weights, 1)
    limit = add("Mul", add("Slice", totals, [-1], [2**62], [1]), top_p)
    return add("Less", add("Sub", totals, weights), limit)
