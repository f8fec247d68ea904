"""The ways in which a graph keeps a row with no visible key from becoming NaN."""

import math
from dataclasses import dataclass

import ml_dtypes

from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import has_one_use
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.scores import Scores
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, reduced


@dataclass(frozen=True)
class Guard:
    """A `where` that puts zeros among the weights."""

    graph: RewriteGraph
    op: Op
    carried: int
    """The number of the input that the weights come in by."""

    @staticmethod
    def of(graph: RewriteGraph, op: Op) -> "Guard | None":
        for carried, other in ((1, 2), (2, 1)) if op.name == "hip.where" else ():
            if graph.number(op.inputs[other]) == 0 and op.types[carried] == op.result:
                return Guard(graph, op, carried)
        return None

    @property
    def condition(self) -> ir.Value:
        return self.op.inputs[0]

    @property
    def is_by_row(self) -> bool:
        return self.op.types[0].shape[-1:] in ((), (1,))

    @property
    def is_by_key(self) -> bool:
        return self.op.types[0].shape[-2:-1] in ((), (1,))

    def replaces_nans(self) -> bool:
        test = self.graph.producer(self.condition, "hip.isnan")
        is_own = test is not None and test.inputs[0] == self.op.inputs[2]
        return is_own and self.carried == 2 and has_one_use(self.condition)

    def tests(self, softmax: Op) -> bool:
        """Whether it looks at the softmax's own input, as PyTorch's safe softmax does."""
        is_alike = softmax.result.shape == self.op.result.shape
        return is_alike and self._zeroes_rows_of(softmax.inputs[0])

    def _zeroes_rows_of(self, x: ir.Value) -> bool:
        """Whether it zeroes the rows where `x` is all -inf, by a test that nothing else uses."""
        graph, value, zeroes_if, is_folded = self.graph, self.condition, self.carried == 2, False
        for _ in range(2 * LONGEST_IDIOM):
            op = graph.definition(value)
            if op is None or not has_one_use(value):
                break
            if op.name == "hip.equal" and zeroes_if and graph.number(op.inputs[1]) == -math.inf:
                tested = op.inputs[0] if is_folded else self._rows(op.inputs[0], "hip.reduce_max")
                return tested is not None and tested == x
            # Of truth values, the least is "all" and the greatest is "any".
            fold = "hip.reduce_min" if zeroes_if else "hip.reduce_max"
            if op.name == "hip.not":
                value, zeroes_if = op.inputs[0], not zeroes_if
            elif op.name == "hip.cast":
                value = op.inputs[0]
            elif not is_folded and (rows := self._rows(value, fold)) is not None:
                value, is_folded = rows, True
            else:
                break
        return False

    def _rows(self, value: ir.Value, reduction: str) -> ir.Value | None:
        """Return the tensor whose rows were reduced to give `value`, if there is one."""
        found = reduced(self.graph, value, reduction)
        is_over_rows = found and found.rows.axes == (len(found.rows.shape) - 1,)
        return found.of if found and is_over_rows and found.lines_up(self.condition) else None

    def repeats_mask_of(self, scores: Scores) -> bool:
        """Whether it zeroes the weights of just those scores that a `where` has filled."""
        if [masking.op.result.shape for masking in scores.maskings] != [self.op.result.shape]:
            return False
        [masking] = scores.maskings
        is_same = (masking.operand, masking.carried) == (self.condition, self.carried)
        return masking.op.name == "hip.where" and is_same

    def leaves_whole_weights(self, scores: Scores) -> bool:
        """Whether it repeats a mask whose fill is below all scores, and so takes none's weight."""
        if not self.repeats_mask_of(scores):
            return False
        [masking] = scores.maskings
        limits = ml_dtypes.finfo(masking.op.result.dtype.numpy)  # type: ignore[no-untyped-call]
        return masking.fill is not None and masking.fill <= float(limits.min)
