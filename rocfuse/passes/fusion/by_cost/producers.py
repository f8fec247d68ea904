"""Step two: from the results backward, each remaining op goes where it costs least.

It is computed again inside every kernel that reads it; or one of them computes and also stores
it; or it gets a kernel of its own.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.ops.contractions import (
    CONVS,
    QUANTIZED_CONV,
    finds_input_turned,
    turned_input,
)
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.families.gemm.routing import is_worth_tiling
from rocfuse.passes.fusion.by_cost.feeds import Feed, patch_reads
from rocfuse.passes.fusion.by_cost.state import (
    LAST,
    SCATTER_PENALTY,
    Draft,
    Rank,
    State,
    input_types,
    view_of,
)
from rocfuse.passes.fusion.graph import FusionNode, FusionValue
from rocfuse.passes.fusion.plan import Reason
from rocfuse.targets import cost
from rocfuse.types.extents.symbolic import possibly, typical

MOST_COPIES = 32
"""How often one op may appear, over all kernels. Without a limit, that can double at every op."""
_LEAST_TILE, _TILE = 16, 64
"""The extents between which a contraction's tile is assumed to lie."""
_MANY_SLICES = 16
"""From this many slices of one tensor on, their readers are worth a launch to make them alike."""
_PROLOGUE_PENALTY = 4
"""Arithmetic in a contraction's main loop stalls the matrix unit."""
_GROWING = ("hip.expand", "hip.tile", "hip.pad")
_MOST_UNROLLED = 16
_UNROLLED_IN_A_ROW = 4
"""How often a scan or a sort has the code of its inputs."""
_UNAFFORDABLE = 1e12
"""A cap on instruction counts, which nested windows would multiply until they overflow."""

_Way = int
"""Names the index map from a kernel's space to a value. Reads in one way are one read."""
_IN_STEP: _Way = 0
"""This way reads one element for each point of the kernel's space, in the same order."""


class _Read(NamedTuple):
    elements: float
    """How many times the kernel evaluates the value."""
    unrolled: int = 1
    """How many times the code for that appears."""
    in_main_loop: bool = False
    is_one_to_one: bool = False
    """The kernel comes by each element once, so it could store them too."""
    feed: Feed | None = None


_Reads = dict[_Way, _Read]
_Readers = dict[Draft, _Reads]


class _Cone(NamedTuple):
    """An op with the producers that only it uses, which will follow wherever it goes."""

    instructions: float
    bytes: float
    """The size of the values that the ops read."""
    folds: bool
    """Whether one is a pool or the like, which cannot follow it into a core's kernel."""


class ProducerPlacer:
    def __init__(self, state: State) -> None:
        self.state = state
        self.readers: dict[FusionValue, _Readers] = defaultdict(dict)
        self.cones: dict[FusionNode, _Cone] = {}
        self.ways: dict[Hashable, _Way] = {}

    def run(self) -> None:
        state = self.state
        for node in state.order:
            if node.op is not None and node not in state.provider:
                self.cones[node] = self._cone(node)
        for node in reversed(state.order):
            if node.op is None:
                self._need((*node.operands, *node.captures), state.rank_of(node))
            elif node in state.provider:
                self._read_for_core(node, state.provider[node])
            elif node.is_reshape:
                self._place_reshape(node)
            else:
                self._place(node)

    def _cone(self, node: FusionNode) -> _Cone:
        profile, size = self.state.profile(node), _size(node)
        instructions, read, folds = profile.instructions, 0.0, bool(profile.folds)
        inputs = dict(zip(node.inputs, zip(input_types(node), profile.reads)))
        for value, (tensor, times) in inputs.items():
            used = min(1.0, size * times / max(typical(tensor.size), 1))
            if value.producer in self.cones and all(user is node for user in value.users):
                inner = self.cones[value.producer]
                instructions += inner.instructions * times
                read += inner.bytes * used
                folds |= inner.folds
            elif not self.state.is_literal(value):
                read += typical(tensor.bytes) * used
        return _Cone(min(instructions, _UNAFFORDABLE), read, folds)

    # Who reads what.

    def _need(self, values: Iterable[FusionValue], rank: Rank) -> None:
        deadline = self.state.deadline
        deadline.update({value: min(rank, deadline.get(value, LAST)) for value in values})

    def _read_for_core(self, node: FusionNode, draft: Draft) -> None:
        op, profile = view_of(node), self.state.profile(node)
        product = op.definition.product(op).typical if op.definition.product else None
        inputs = zip(node.inputs, input_types(node), profile.reads)
        for number, (value, tensor, times) in enumerate(inputs):
            if value.producer not in self.cones or value.producer in draft.members:
                continue
            if _must_be_stored(op, number, value):
                self._need([value], draft.rank)  # to be stored in the order that the sum reads
                continue
            is_row = op.kind is Kind.REDUCTION and number == 0
            is_paired = is_row or (op.kind is Kind.POINTWISE and tensor.size == op.result.size)
            read = _Read(_size(node) * times, is_one_to_one=is_paired)
            if op.kind is Kind.RECURRENCE:
                read = _Read(typical(tensor.size), _MOST_UNROLLED)
            elif op.kind is Kind.ORDERED:
                read = _Read(typical(tensor.size), _UNROLLED_IN_A_ROW)
            elif product is not None and product.scores:
                read = _read_by_attention(product, number, typical(tensor.size))
            elif product is not None and number < 2 and is_worth_tiling(product):
                shared_by = min(self._tile(product), product.n if number == 0 else product.m)
                feed = Feed.of(op, self.state.gpu) if number == 0 else None
                once = patch_reads(op, self.state.gpu) if number == 0 and product.window else None
                read = _Read(once or read.elements / shared_by, in_main_loop=True, feed=feed)
            elif product is not None:
                read = _Read(read.elements, _unrolled(times))
            if node in draft.in_step:
                way = _IN_STEP if is_paired else self._way(_IN_STEP, node, number)
            else:
                way = self._way(node, node, number)
            self.readers[value].setdefault(draft, {})[way] = read

    def _tile(self, product: MatmulShape) -> int:
        """A small product takes small tiles, so as to have one for each compute unit."""
        each = product.batch * product.m * product.n // self.state.gpu.compute_units
        return min(max(math.isqrt(each), _LEAST_TILE), _TILE)

    def _add(self, node: FusionNode, draft: Draft, reads: _Reads) -> None:
        op, profile = view_of(node), self.state.profile(node)
        self.state.add(draft, node, self._code(node, reads))
        inputs = zip(node.inputs, input_types(node), profile.reads)
        for number, (value, tensor, times) in enumerate(inputs):
            if value.producer not in self.cones:
                continue
            onward = self.readers[value].setdefault(draft, {})
            if (op.kind is Kind.POINTWISE or node.is_reshape) and tensor.size == op.result.size:
                onward.update((way, _fed(read, node, number)) for way, read in reads.items())
                continue
            for way, read in reads.items():
                onward[self._way(way, node, number)] = _Read(
                    read.elements * times,
                    read.unrolled * _unrolled(times),
                    read.in_main_loop,
                    read.is_one_to_one and node.name == "hip.transpose",
                    _fed(read, node, number).feed,
                )

    def _way(self, start: Hashable, node: FusionNode, number: int) -> _Way:
        """The way to an op's input. Equal broadcasts, and equal transposes, go the same way."""
        op = view_of(node)
        step: Hashable = (node, number)
        if op.kind is Kind.POINTWISE or node.name == "hip.transpose":
            step = (op.attributes.get("perm"), op.types[number].shape, op.result.shape)
        return self.ways.setdefault((start, step), len(self.ways) + 1)

    def _code(self, node: FusionNode, reads: _Reads) -> float:
        return self.state.profile(node).code * sum(read.unrolled for read in reads.values())

    # The choice.

    def _place_reshape(self, node: FusionNode) -> None:
        """A reshape is free both inside kernels and between them."""
        for draft, reads in self.readers.pop(node.outputs[0], {}).items():
            self._add(node, draft, reads)
        if (rank := self.state.deadline.get(node.outputs[0])) is not None:
            self._need(node.inputs, rank)

    def _place(self, node: FusionNode) -> None:
        readers = self.readers.pop(node.outputs[0], {})
        for result in node.outputs[1:]:
            for draft, reads in self.readers.pop(result, {}).items():
                renamed = {self._way(way, node, -1): read for way, read in reads.items()}
                readers.setdefault(draft, {}).update(renamed)
        refusals = {d: why for d in readers if (why := self._obstacle(node, d, readers[d]))}
        host = self._host(node, readers, refusals)
        if refusals or any(result in self.state.deadline for result in node.outputs):
            reason = Reason.STORED_ANYWAY
        elif self._copies(node, readers) > MOST_COPIES:
            reason = Reason.TOO_MANY_COPIES
        elif self._sets_readers_apart(node, readers):
            reason, host = Reason.SHARED_KERNEL, None
        elif self._is_slower_inside(node, readers, host):
            reason = Reason.SLOWER
        else:
            for draft, reads in readers.items():
                self._add(node, draft, reads)
            return
        self._store(node, host, readers)
        for user in (user for result in node.outputs for user in result.users):
            refused = (refusals[draft] for draft in self.state.homes[user] if draft in refusals)
            self.state.reasons[node, user] = next(refused, reason)

    def _copies(self, node: FusionNode, readers: _Readers) -> int:
        """What reads no memory, such as an extent, is as good as a literal in any one kernel."""
        counts = [len(reads) for reads in readers.values()]
        return sum(counts) if self.cones[node].bytes else max(counts, default=0)

    def _sets_readers_apart(self, node: FusionNode, readers: _Readers) -> bool:
        """Whether it is one of many small slices, whose offsets would each need new kernels.

        Merged siblings leave such slices to every layer. A kernel with symbols is compiled in
        several variants, while one launch copies dozens of slices.
        """
        op = view_of(node)
        if node.name != "hip.slice" or op.types[0].symbols or not any(map(_has_symbols, readers)):
            return False
        gpu, others = self.state.gpu, node.inputs[0].users
        is_small = cost.memory_seconds(op.types[0].bytes, gpu) < cost.launch_seconds(gpu)
        return is_small and sum(other.name == node.name for other in others) >= _MANY_SLICES

    def _store(self, node: FusionNode, host: Draft | None, readers: _Readers) -> None:
        state, size = self.state, view_of(node).result.size
        if host is None:
            host = Draft((state.level[node], state.number[node]), size=size)
            state.drafts.append(host)
            self._add(node, host, {_IN_STEP: _Read(_size(node), is_one_to_one=True)})
        else:
            self._add(node, host, readers[host])
        host.stored.update(node.outputs)
        state.provider[node] = host

    def _obstacle(self, node: FusionNode, draft: Draft, reads: _Reads) -> Reason | None:
        if draft.core and self.state.profile(node).folds:
            return Reason.TWO_CORES
        added = len(self.state.buffers(node.inputs) - draft.arguments) - 1
        return draft.lacks_room(added, self._code(node, reads))

    def _host(
        self, node: FusionNode, readers: _Readers, refusals: dict[Draft, Reason]
    ) -> Draft | None:
        """The first kernel to read the op, if that can also store it in time for the others."""
        first = min(readers, key=lambda draft: draft.rank, default=None)
        if first is None or first in refusals or len(node.outputs) > 1 or len(readers[first]) > 1:
            return None
        [(way, read)] = readers[first].items()
        if not read.is_one_to_one or first.rank > self.state.deadline.get(node.outputs[0], LAST):
            return None
        if way != _IN_STEP and self.state.prefers_own_launch(view_of(node).result, SCATTER_PENALTY):
            return None
        added = len(self.state.buffers(node.inputs) - first.arguments)
        return None if first.lacks_room(added, 0) else first

    def _is_slower_inside(self, node: FusionNode, readers: _Readers, host: Draft | None) -> bool:
        """If an upsample or a pad costs main loops nothing, its input is the one to store."""
        feeds = [read.feed for reads in readers.values() for read in reads.values()]
        if node.name in _GROWING and all(x and not x.through(node)[0] for x in feeds):
            return False
        return self._recomputing(node, readers) > self._storing(node, readers, host)

    def _recomputing(self, node: FusionNode, readers: _Readers) -> float:
        return sum(
            self._computing(node, read) for reads in readers.values() for read in reads.values()
        )

    def _storing(self, node: FusionNode, readers: _Readers, host: Draft | None) -> float:
        tensor, gpu = view_of(node).result.typical, self.state.gpu
        seconds = self._computing(node, _Read(tensor.size))
        seconds += cost.memory_seconds(tensor.bytes, gpu)
        for draft, reads in readers.items():
            for read in reads.values() if draft is not host else ():
                seconds += self._loading(tensor.bytes, read.elements / max(tensor.size, 1))
        is_launched_anyway = self.cones[node].folds and any(draft.core for draft in readers)
        return seconds + (0 if host or is_launched_anyway else cost.launch_seconds(gpu))

    def _computing(self, node: FusionNode, read: _Read) -> float:
        cone = self.cones[node]
        instructions = cone.instructions * (_PROLOGUE_PENALTY if read.in_main_loop else 1)
        arithmetic = cost.instruction_seconds(instructions * read.elements, self.state.gpu)
        times = read.elements / max(_size(node), 1)
        return arithmetic + self._loading(cone.bytes, times) + self._slowing(node, read.feed)

    def _slowing(self, node: FusionNode, feed: Feed | None) -> float:
        """What a main loop loses by the op, or by the arithmetic that follows it there."""
        if feed is None:
            return 0
        return feed.through(node)[0] or feed.plain_seconds * bool(self.cones[node].instructions)

    def _loading(self, count: float, times: float) -> float:
        """Reading again hits ever nearer caches, so the cost grows slower than the reads do."""
        gpu = self.state.gpu
        again = (math.sqrt(times) - 1) * count if times > 1 else 0
        first = cost.memory_seconds(count * min(times, 1), gpu, working_set=count)
        return first + cost.memory_seconds(again, gpu, working_set=0)


def _size(node: FusionNode) -> int:
    return typical(view_of(node).result.size)


def _fed(read: _Read, node: FusionNode, number: int) -> _Read:
    return read._replace(feed=read.feed.through(node)[1][number]) if read.feed else read


def _has_symbols(draft: Draft) -> bool:
    return any(view_of(node).result.symbols for node in draft.members)


def _must_be_stored(op: Op, number: int, value: FusionValue) -> bool:
    """Whether it is a convolution's input to be turned, or its image padded to whole vectors."""
    assert value.producer is not None
    if Trait.CONVOLUTION in op.traits and _is_copy(view_of(value.producer)):
        return True
    if number == turned_input(op) and not value.producer.is_reshape:  # which is never stored
        return not finds_input_turned(op, view_of(value.producer))
    if number != 0 or op.name not in CONVS or value.producer.name != "hip.pad":
        return False
    channels = view_of(value.producer).types[0].shape[1]
    return op.name == QUANTIZED_CONV or possibly(channels != op.types[0].shape[1])


def _is_copy(op: Op) -> bool:
    """Whether it is the transpose that moves nothing, which `--pack-weights` adds."""
    return op.name == "hip.transpose" and list(op["perm"]) == sorted(op["perm"])


def _unrolled(times: float) -> int:
    return max(1, min(int(times), _MOST_UNROLLED))


def _read_by_attention(product: MatmulShape, number: int, size: int) -> _Read:
    """Queries are read once, keys and values by each tile of queries, and a mask for each score."""
    if number == 0:
        return _Read(size)
    if number < 3:
        return _Read(size * max(1, product.m / _TILE), in_main_loop=True)
    scores = product.batch * product.m * product.k
    return _Read(scores, _MOST_UNROLLED)
