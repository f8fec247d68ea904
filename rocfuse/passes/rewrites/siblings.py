"""Finds the contractions that can be merged, and judges whether that saves a launch."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import EMPTY, RESHAPES, Graph, sole_user
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM
from rocfuse.passes.rewrites.replay import packable

FEW_ROWS = 256
"""Up to this many rows, one wide product fills the GPU better than two, and is worth having even
for the same number of launches."""
LOOKAHEAD = 64
"""How many ops after a sibling are looked at."""
ORDINARY_SCALE = 1024
"""A factor beyond this, or its reciprocal, stays a scalar, where `Narrow` can see it."""

_SLICES = ("hip.slice", "tensor.extract_slice")


@dataclass(frozen=True)
class Step:
    """A bias or a literal factor after a sibling, which the merged contraction can apply."""

    operation: ir.Operation
    chained: int
    """The number of the operand that comes from the sibling."""
    operand: ir.Value


@dataclass(frozen=True)
class Sibling:
    operation: ir.Operation
    op: Op
    epilogue: dict[str, Step]
    stranded: frozenset[ir.Operation]
    """The pointwise ops that would be the rest of its epilogue, but after a slice need a kernel."""

    @property
    def width(self) -> int:
        return self.op.result.shape[-1]

    @property
    def weights(self) -> list[ir.Value]:
        return [*self.op.data_inputs()[1:], *(step.operand for step in self.epilogue.values())]


class SiblingFinder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Weights are moved up to the first sibling, so they may depend on nothing that stays.
        self.weights: set[ir.Value] = set()
        for value in packable(graph):
            producers = map(mlir.defining_op, value.owner.operands)
            if all(p is None or p.name == EMPTY or self._are_weights(p.results) for p in producers):
                self.weights.add(value)

    def _are_weights(self, values: Iterable[ir.Value]) -> bool:
        return all(value in self.weights for value in values)

    def groups(self, family: list[ir.Operation]) -> list[list[Sibling]]:
        """Those of `family`, which share a left operand, that can be merged with one another."""
        groups: dict[Hashable, list[Sibling]] = defaultdict(list)
        for sibling in filter(None, map(self._sibling, family)):
            op = sibling.op
            # Only with a positive beta is a missing `c` the same as one of -0.
            lacks_c = op.name == "hip.gemm" and not op.has(2) and not 0 < op["beta"] < math.inf
            groups[repr(op.attributes), lacks_c].append(sibling)
        return list(groups.values())

    def _sibling(self, operation: ir.Operation) -> Sibling | None:
        op = self.graph.view(operation)
        if op is None or op.types[1].rank != 2 or op.inputs[1] not in self.weights:
            return None
        if not op.result.size or not op.result.dtype.is_float:
            return None
        if op.has(2) and not self._is_bias(op.inputs[2], op):
            return None
        epilogue, value = {}, operation.result
        if (step := self._step(value, "hip.add")) and self._is_bias(step.operand, op):
            epilogue["hip.add"], value = step, step.operation.result
        if step := self._scaling(value):
            epilogue[step.operation.name], value = step, step.operation.result
        stranded = self._stranded(value)
        return None if stranded is None else Sibling(operation, op, epilogue, stranded)

    def _is_bias(self, value: ir.Value, op: Op) -> bool:
        tensor = mlir.type_of(value)
        is_row = tensor.size == 1 or tensor.size == tensor.shape[-1] == op.result.shape[-1]
        return is_row and value in self.weights

    def _step(self, value: ir.Value, *names: str) -> Step | None:
        user = sole_user(value)
        op = self._view(user) if user is not None and user.name in names else None
        if op is None or value not in op.inputs or op.result != mlir.type_of(value):
            return None
        number = op.inputs.index(value)
        is_divisor = number == 1 and op.name == "hip.div"
        return None if is_divisor else Step(user, 1 + number, op.inputs[1 - number])

    def _scaling(self, value: ir.Value) -> Step | None:
        """A literal factor. Attention applies it after the heads are split."""
        for _ in range(LONGEST_IDIOM):
            user = sole_user(value)
            if user is None or user.name not in (*RESHAPES, "hip.transpose"):
                break
            if (view := self._view(user)) is None or view.inputs[0] != value:
                return None
            value = user.result
        step = self._step(value, "hip.mul", "hip.div")
        number = self.graph.number(step.operand) if step and step.operand in self.weights else None
        return step if number and 1 / ORDINARY_SCALE <= abs(number) <= ORDINARY_SCALE else None

    def _stranded(self, value: ir.Value) -> frozenset[ir.Operation] | None:
        """None if a slice of the merged result would have to be copied out by a kernel."""
        pointwise: set[ir.Operation] = set()
        seen: set[tuple[ir.Operation, bool]] = set()
        needs_kernel = is_stored_anyway = False
        pending = [(value, False)]
        while pending and len(seen) < LOOKAHEAD:
            value, is_computed = pending.pop()
            for user in (use.owner.operation for use in value.uses):
                op = self._view(user)
                if op is None and not is_computed:
                    return None
                if op is None or op.kind not in (Kind.VIEW, Kind.POINTWISE):
                    # A reduction takes pointwise producers in for nothing.
                    needs_kernel |= is_computed and not (op and op.kind is Kind.REDUCTION)
                elif (user, is_computed) not in seen:
                    seen.add((user, is_computed))
                    is_stored_anyway |= op.name in _SLICES and not is_computed
                    if op.kind is Kind.POINTWISE:
                        pointwise.add(user)
                    pending.append((user.result, is_computed or op.kind is Kind.POINTWISE))
        if not all(is_computed for _, is_computed in pending):
            return None
        return frozenset(pointwise if (needs_kernel or pending) and not is_stored_anyway else ())

    def _view(self, operation: ir.Operation) -> Op | None:
        return self.graph.view(operation) if operation.block == self.graph.block else None


def worth_merging(group: list[Sibling]) -> list[Sibling]:
    """The siblings to merge: none, unless that saves a launch or costs none and widens a product.

    Siblings whose stranded ops meet, as a gate's and its value's do, need one kernel between them.
    """
    owners: dict[ir.Operation, int] = {}
    leaders = list(range(len(group)))
    for n, sibling in enumerate(group):
        leaders[n] = min((owners.get(o, n) for o in sibling.stranded), default=n)
        owners.update(dict.fromkeys(sibling.stranded, leaders[n]))
    followed = {leader for n, leader in enumerate(leaders) if leader != n}
    kept = [s for s, leader in zip(group, leaders) if not s.stranded or leader in followed]
    if len(kept) < 2:
        return []
    saved = len(kept) - 1 - len(followed)
    rows = kept[0].op.result.size // kept[0].width
    return kept if saved > 0 or (saved == 0 and rows <= FEW_ROWS) else []
