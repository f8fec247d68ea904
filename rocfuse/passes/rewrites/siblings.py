"""Finds the contractions that can be merged, and judges whether that saves a launch."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import RESHAPES, OpNode, has_one_use
from rocfuse.dialects.ops import packed
from rocfuse.dialects.ops.caches import STORE
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM
from rocfuse.passes.rewrites.replay import packable

FEW_ROWS = 256
"""Up to this many rows, one wide product fills the GPU better than two, and is worth having even
for the same number of launches."""
LARGEST_INPUT = 2**20
"""The elements of a weight that is a graph input. Those are not joined when loading but chosen
between in the main loop, which pays only while a launch is much of the product's time."""
LOOKAHEAD = 64
"""How many ops after a sibling are looked at."""
ORDINARY_SCALE = 1024
"""A factor beyond this, or its reciprocal, stays a scalar, where `Narrow` can see it."""

_SLICES = ("hip.slice", "tensor.extract_slice")


@dataclass(frozen=True)
class EpilogueStep:
    """A bias or a literal factor after a sibling, which the merged contraction can apply."""

    operation: ir.Operation
    chained: int
    """The number of the operand that comes from the sibling."""
    operand: ir.Value


@dataclass(frozen=True)
class Sibling:
    node: OpNode
    op: Op
    epilogue: dict[str, EpilogueStep]
    stranded: frozenset[OpNode]
    """The pointwise ops that would be the rest of its epilogue, but after a slice need a kernel."""

    @property
    def width(self) -> int:
        return self.op.result.shape[-1]

    @property
    def bias(self) -> ir.Value | None:
        return _bias_of(self.op)

    @property
    def weights(self) -> list[ir.Value]:
        return [*self.op.data_inputs()[1:], *(step.operand for step in self.epilogue.values())]


def _bias_of(op: Op) -> ir.Value | None:
    number = packed.BIAS if op.name == packed.MATMUL else 2
    return op.inputs[number] if op.has(number) else None


def _form(op: Op) -> Hashable:
    """What products must have in common to be one."""
    if op.name == packed.MATMUL:
        zeros = op.has(packed.ZEROS) and op.types[packed.ZEROS].dtype
        return op["bits"], op["block_size"], op.types[1].dtype, zeros
    # Only with a positive beta is a missing `c` the same as one of -0.
    lacks_c = op.name == "hip.gemm" and not op.has(2) and not 0 < op["beta"] < math.inf
    return repr(op.attributes), lacks_c


class SiblingFinder:
    def __init__(self, graph: RewriteGraph, nodes: list[OpNode]) -> None:
        self.graph = graph
        self.top_level = set(nodes)
        # Weights are moved up to the first sibling, so they may depend on nothing that stays.
        self.weights: set[ir.Value] = set()
        for node in packable(nodes):
            sources = graph.sources(node.operation.operands)
            if all(s.is_empty or s.results[0] in self.weights for s in sources):
                self.weights.add(node.results[0])

    def groups(self, family: list[OpNode]) -> list[list[Sibling]]:
        """Group the members of `family`, which share a left operand, into sets that can merge."""
        groups: dict[Hashable, list[Sibling]] = defaultdict(list)
        for sibling in filter(None, map(self._sibling, family)):
            groups[_form(sibling.op)].append(sibling)
        return list(groups.values())

    def _sibling(self, node: OpNode) -> Sibling | None:
        op = node.op
        if op is None or op.result.size == 0 or not self._has_weights(op):
            return None
        if (bias := _bias_of(op)) is not None and not self._is_bias(bias, op):
            return None
        epilogue, value = {}, node.results[0]
        if (step := self._step(value, "hip.add")) and self._is_bias(step.operand, op):
            epilogue["hip.add"], value = step, step.operation.result
        if step := self._scaling(value):
            epilogue[step.operation.name], value = step, step.operation.result
        stranded = self._stranded(value)
        return None if stranded is None else Sibling(node, op, epilogue, stranded)

    def _has_weights(self, op: Op) -> bool:
        if op.name == packed.MATMUL:
            return not op.has(packed.GROUPS) and self.weights.issuperset(op.data_inputs()[1:])
        is_matrix = op.types[1].rank == 2 and not op.types[1].symbols
        return is_matrix and op.result.dtype.is_float and self._is_weight(op.inputs[1], op)

    def _is_bias(self, value: ir.Value, op: Op) -> bool:
        tensor = mlir.type_of(value)
        is_row = tensor.size == 1 or tensor.size == tensor.shape[-1] == op.result.shape[-1]
        return is_row and self._is_weight(value, op)

    def _is_weight(self, value: ir.Value, op: Op) -> bool:
        if not isinstance(value, ir.BlockArgument):
            return value in self.weights
        is_short = op.result.typical.size <= FEW_ROWS * op.result.shape[-1]
        return is_short and op.types[1].size <= LARGEST_INPUT

    def _step(self, value: ir.Value, *names: str) -> EpilogueStep | None:
        user = self._sole_user(value, *names)
        if user is None or (op := user.op) is None or op.result != mlir.type_of(value):
            return None
        number = op.inputs.index(value)
        if number == 1 and op.name == "hip.div":
            return None
        return EpilogueStep(user.operation, 1 + number, op.inputs[1 - number])

    def _scaling(self, value: ir.Value) -> EpilogueStep | None:
        """Find a literal factor. Attention applies it after the heads are split."""
        for _ in range(LONGEST_IDIOM):
            if (view := self._sole_user(value, *RESHAPES, "hip.transpose")) is None:
                break
            value = view.results[0]
        step = self._step(value, "hip.mul", "hip.div")
        number = self.graph.number(step.operand) if step and step.operand in self.weights else None
        return step if number and 1 / ORDINARY_SCALE <= abs(number) <= ORDINARY_SCALE else None

    def strands_nothing(self, value: ir.Value) -> bool:
        """Whether `value` can become a slice with no kernel added."""
        return self._stranded(value) == frozenset()

    def _stranded(self, value: ir.Value) -> frozenset[OpNode] | None:
        """Return None if the views after the sibling are too many to follow."""
        pointwise: set[OpNode] = set()
        seen: set[tuple[OpNode, bool]] = set()
        needs_kernel = is_stored_anyway = False
        pending = [(value, False)]
        while pending and len(seen) < LOOKAHEAD:
            value, is_computed = pending.pop()
            for user in self.graph.users(value):
                op = user.op if user in self.top_level else None
                if op is None and not is_computed:
                    continue  # the merged contraction's epilogue stores the slice
                if op is not None and op.name == STORE:
                    continue  # whatever writes the rows also computes them
                if op is None or op.kind not in (Kind.VIEW, Kind.POINTWISE):
                    # A reduction takes pointwise producers in for nothing.
                    needs_kernel |= is_computed and not (op and op.kind is Kind.REDUCTION)
                elif (user, is_computed) not in seen:
                    seen.add((user, is_computed))
                    is_stored_anyway |= op.name in _SLICES and not is_computed
                    if op.kind is Kind.POINTWISE:
                        pointwise.add(user)
                    pending.append((user.results[0], is_computed or op.kind is Kind.POINTWISE))
        if not all(is_computed for _, is_computed in pending):
            return None
        return frozenset(pointwise if (needs_kernel or pending) and not is_stored_anyway else ())

    def _sole_user(self, value: ir.Value, *names: str) -> OpNode | None:
        """The one op that reads `value`, if it has one of `names`."""
        user = self.graph.users(value)[0] if has_one_use(value) else None
        if user and user in self.top_level and user.name in names and user.op:
            return user if value in user.op.inputs else None
        return None


def worth_merging(group: list[Sibling]) -> list[Sibling]:
    """The siblings to merge: none, unless that saves a launch or costs none and widens a product.

    Siblings whose stranded ops meet, as a gate's and its value's do, need one kernel between them.
    """
    owners: dict[OpNode, int] = {}
    leaders = list(range(len(group)))
    for n, sibling in enumerate(group):
        leaders[n] = min((owners.get(node, n) for node in sibling.stranded), default=n)
        owners.update(dict.fromkeys(sibling.stranded, leaders[n]))
    followed = {leader for n, leader in enumerate(leaders) if leader != n}
    kept = [s for s, leader in zip(group, leaders) if not s.stranded or leader in followed]
    if len(kept) < 2:
        return []
    saved = len(kept) - 1 - len(followed)
    rows = kept[0].op.result.typical.size // kept[0].width
    return kept if saved > 0 or (saved == 0 and rows <= FEW_ROWS) else []
