"""Step two: from the results backward, each remaining op goes where it costs least.

It is computed again inside every kernel that reads it; or one of them computes and also stores
it; or it gets a kernel of its own.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op
from rocfuse.lowering.defaults import is_worth_tiling
from rocfuse.passes.fusion.by_cost.state import Draft, State, view_of
from rocfuse.passes.fusion.graph import Node, Value
from rocfuse.passes.fusion.plan import Reason
from rocfuse.targets import cost

_TILE = 64
"""The extent that a contraction's tile is assumed to have."""
_PROLOGUE_PENALTY = 4
"""Arithmetic in a contraction's main loop stalls the matrix unit, and rules out direct copies."""
_MOST_UNROLLED = 16

_Way = int
"""Names the index map from a kernel's space to a value. Reads in one way are one read."""
_IN_STEP: _Way = 0
"""One element for each point of the kernel's space, in the same order."""


@dataclass(frozen=True)
class _Read:
    elements: float
    """How many times the kernel evaluates the value."""
    copies: int = 1
    """How many times the code for that appears."""
    in_main_loop: bool = False
    may_fold: bool = False


_Reads = dict[Draft, dict[_Way, _Read]]


@dataclass(frozen=True)
class _Cone:
    """An op with the producers that only it uses, which will follow wherever it goes."""

    instructions: float
    bytes: float
    """Of the values that they read."""


class ProducerPlacer:
    def __init__(self, state: State) -> None:
        self.state = state
        self.reads: dict[Value, _Reads] = defaultdict(lambda: defaultdict(dict))
        self.in_memory: set[Value] = set()
        self.cones: dict[Node, _Cone] = {}
        self.ways: dict[tuple[_Way, Node, int], _Way] = {}

    def run(self) -> None:
        state = self.state
        for node in state.order:
            if node.view is not None and node not in state.provider:
                self.cones[node] = self._cone(node)
        for node in reversed(state.order):
            if node.view is None:
                self.in_memory.update((*node.operands, *node.captures))
            elif node in self.cones:
                self._place(node)
            else:
                self._read_for_core(node, state.provider[node])

    def _cone(self, node: Node) -> _Cone:
        profile, size = self.state.profile(node), view_of(node).result.size
        instructions, read = profile.instructions, 0.0
        for value, times in dict(zip(node.inputs, profile.reads)).items():
            if not self.state.buffers([value]):
                continue
            tensor = mlir.type_of(value.handle)
            used = min(1.0, size * times / max(tensor.size, 1))
            inner = self.cones.get(value.producer) if value.producer else None
            if inner is not None and all(user is node for user in value.users):
                instructions += inner.instructions * times
                read += inner.bytes * used
            else:
                read += tensor.bytes * used
        return _Cone(instructions, read)

    # Who reads what.

    def _read_for_core(self, node: Node, draft: Draft) -> None:
        op, profile = view_of(node), self.state.profile(node)
        product = op.definition.product(op) if op.definition.product else None
        for number, (value, times) in enumerate(zip(node.inputs, profile.reads)):
            if value.producer in draft.members:
                continue
            read = _Read(op.result.size * times)
            if product is not None and number < 2 and is_worth_tiling(product):
                shared_by = min(_TILE, product.n if number == 0 else product.m)
                read = _Read(read.elements / shared_by, in_main_loop=True)
            elif product is not None:
                read = _Read(read.elements, min(int(times), _MOST_UNROLLED))
            is_the_row = node is draft.core and product is None and number == 0
            self.reads[value][draft][
                _IN_STEP if is_the_row else self._way(_IN_STEP, node, number)
            ] = read

    def _way(self, way: _Way, node: Node, number: int) -> _Way:
        return self.ways.setdefault((way, node, number), len(self.ways) + 1)

    def _add(self, node: Node, draft: Draft, reads: dict[_Way, _Read]) -> None:
        op, profile = view_of(node), self.state.profile(node)
        self.state.add(draft, node, self._code(node, reads))
        tensors = [t for n, t in enumerate(op.types) if op.has(n) and not op.is_static_input(n)]
        for number, (value, tensor, times) in enumerate(zip(node.inputs, tensors, profile.reads)):
            in_step = _keeps_order(op) and tensor.size == op.result.size
            for way, read in reads.items():
                copies = read.copies * max(1, min(int(times), _MOST_UNROLLED))
                inner = _Read(read.elements * times, copies, read.in_main_loop, read.may_fold)
                self.reads[value][draft][way if in_step else self._way(way, node, number)] = inner

    def _code(self, node: Node, reads: dict[_Way, _Read]) -> float:
        """Views count as a little, so that index arithmetic cannot grow without end."""
        own = 0 if node.is_reshape else max(self.state.profile(node).instructions, len(node.inputs))
        return min(own, 128) * sum(read.copies for read in reads.values())

    # The choice.

    def _place(self, node: Node) -> None:
        readers: _Reads = defaultdict(dict)
        for number, result in enumerate(node.results):
            for draft, reads in self.reads.pop(result, {}).items():
                for way, read in reads.items():
                    readers[draft][self._way(way, node, -number) if number else way] = read
        is_needed = not self.in_memory.isdisjoint(node.results)
        if node.is_reshape:
            for draft, reads in readers.items():
                self._add(node, draft, reads)
            if is_needed:
                self.in_memory.add(node.inputs[0])
            return
        refusals = {d: why for d in readers if (why := self._obstacle(node, d, readers[d]))}
        first = min(readers, key=lambda draft: draft.rank, default=None)
        host = first if first not in refusals and self._can_host(node, first, readers) else None
        if is_needed or refusals:
            reason = Reason.STORED_ANYWAY
        elif self._recomputing(node, readers) <= self._storing(node, readers, host):
            for draft, reads in readers.items():
                self._add(node, draft, reads)
            return
        else:
            reason = Reason.SLOWER
        self._store(node, host, readers)
        for user in (user for result in node.results for user in result.users):
            why = next((why for d, why in refusals.items() if user in d.members), reason)
            self.state.reasons.setdefault((node, user), why)

    def _store(self, node: Node, host: Draft | None, readers: _Reads) -> None:
        state, size = self.state, view_of(node).result.size
        if host is None:
            host = Draft((state.level[node], state.number[node]), size=size)
            state.drafts.append(host)
            self._add(node, host, {_IN_STEP: _Read(size, may_fold=True)})
        else:
            self._add(node, host, readers[host])
        host.stored[node] = None
        state.provider[node] = host

    def _obstacle(self, node: Node, draft: Draft, reads: dict[_Way, _Read]) -> Reason | None:
        if self.state.profile(node).folds and not all(read.may_fold for read in reads.values()):
            return Reason.TWO_CORES
        added = len(self.state.buffers(node.inputs) - draft.arguments) - 1
        return draft.lacks_room(added, self._code(node, reads))

    def _can_host(self, node: Node, draft: Draft | None, readers: _Reads) -> bool:
        if draft is None or len(node.results) > 1 or draft.lacks_room(len(node.inputs), 0):
            return False
        return list(readers[draft]) == [_IN_STEP]

    def _recomputing(self, node: Node, readers: _Reads) -> float:
        return sum(
            self._computing(node, read) for reads in readers.values() for read in reads.values()
        )

    def _computing(self, node: Node, read: _Read) -> float:
        cone, product = self.cones[node], self.state.product
        times = read.elements / max(view_of(node).result.size, 1)
        instructions = cone.instructions * read.elements
        arithmetic = cost.instruction_seconds(instructions, product)
        return arithmetic * (_PROLOGUE_PENALTY if read.in_main_loop else 1) + self._loading(
            cone.bytes, times
        )

    def _storing(self, node: Node, readers: _Reads, host: Draft | None) -> float:
        tensor, product = view_of(node).result, self.state.product
        seconds = self._computing(node, _Read(tensor.size)) + cost.memory_seconds(
            tensor.bytes, product
        )
        for draft, reads in readers.items():
            for read in reads.values() if draft is not host else ():
                seconds += self._loading(tensor.bytes, read.elements / max(tensor.size, 1))
        return seconds + (0 if host else cost.launch_seconds(product))

    def _loading(self, count: float, times: float) -> float:
        """Reading again hits ever nearer caches, so the cost grows slower than the reads do."""
        product = self.state.product
        again = (math.sqrt(times) - 1) * count if times > 1 else 0
        first = cost.memory_seconds(count * min(times, 1), product, working_set=count)
        return first + cost.memory_seconds(again, product, working_set=0)


def _keeps_order(op: Op) -> bool:
    return op.kind is Kind.POINTWISE or op.definition.is_reshape
