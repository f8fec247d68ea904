"""A tile of queries walks the keys: scores, a step of softmax, then weights times values."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from rocfuse.datatypes import DType
from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import ZERO, Index, Var, constant, lesser, mask_of
from rocfuse.elements.terms import SoftmaxWeight, converted
from rocfuse.elements.value import Value
from rocfuse.lowering.access import ceil_div
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.memory import Lds, LoadPolicy
from rocfuse.lowering.formulas import product_formulas
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.lowering.schedules.attention.masks import Masks
from rocfuse.lowering.schedules.attention.softmax import Band, Softmax
from rocfuse.lowering.schedules.attention.tiling import RowLayout, tilings_of
from rocfuse.lowering.schedules.common import Schedule
from rocfuse.lowering.schedules.contraction.distribution import Segment, SplitK
from rocfuse.lowering.schedules.contraction.epilogue import Epilogue
from rocfuse.lowering.schedules.contraction.instructions import multiply, settled
from rocfuse.lowering.schedules.contraction.lds_tile import Fragment
from rocfuse.lowering.schedules.contraction.operands import Operand
from rocfuse.lowering.schedules.contraction.partials import Partials, scratch_for
from rocfuse.lowering.schedules.contraction.pipeline import Pipeline
from rocfuse.lowering.schedules.contraction.slices import Slice
from rocfuse.lowering.schedules.contraction.staging import Buffers, Staging, staging_for
from rocfuse.targets.architectures import Architecture

_ENOUGH_WORKGROUPS = 3
"""On one compute unit. Registers rarely allow more."""
_Corner = dict[Var, Index]
_Queries = Callable[[Index], list[Value]]
"""From a place in the head to this wave's fragments of the queries there."""


class Attention(Schedule):
    def __init__(self, graph: KernelGraph, config: AttentionConfig, target: Architecture) -> None:
        """`config` says which exp2 it wants."""
        self.config = config
        self.formulas, dot = product_formulas(graph)
        assert isinstance(dot.a, SoftmaxWeight)
        self.weight, (batch, m, n) = dot.a, self.formulas.space
        score, key = self.weight.score, dot.var
        tilings = tilings_of(config, score.var.extent, n.extent, self.weight.dtype, target)
        self.scores, self.sums = tilings.scores, tilings.sums
        self.threads = self.sums.threads
        unit = self.sums.unit
        left, right = Fragment(unit.a, unit.a_slots), Fragment(unit.b, unit.b_slots)
        self.queries = Operand(score.a, m, score.var, config.m, self.scores, target, left)
        self.keys = Operand(score.b, key, score.var, config.n, self.scores, target, right)
        self.values = Operand(dot.b, n, key, self.sums.config.n, self.sums, target, right)
        self.loads, self.target = LoadPolicy.of(config.buffer_ops), target

        self.down, self.across = ceil_div(m.extent, config.m), ceil_div(n.extent, self.values.rows)
        tiles, slices = batch.extent * self.down * self.across, ceil_div(key.extent, config.n)
        self.distribution = SplitK(tiles, slices, config.split_k, config.workgroups)
        self.masks = Masks(self.weight, m, self.scores, self._staged_mask(m, target))
        self.walked = [self.keys, self.values, *filter(None, [self.masks.staged])]
        staged = self._staged_bytes(self.walked)
        self.epilogue = Epilogue(self.formulas, dot, self.sums, target, staged)
        self.lds_bytes = max(staged, self.epilogue.slab.bytes)
        require_lds(self.lds_bytes, target)
        if self.distribution.most_parts > 1:
            per_slot = self._vectors * self.sums.unit.d_slots * self.threads
            self.scratch = scratch_for(self.distribution, per_slot, DType.F32)

    def _staged_bytes(self, walked: list[Operand]) -> int:
        parts = self._staging(walked).lds_bytes, self.queries.tile.bytes
        return max(parts) if self.config.hold_queries else sum(parts)

    def _staging(self, walked: list[Operand]) -> Staging:
        room = self.target.lds_bytes - (0 if self.config.hold_queries else self.queries.tile.bytes)
        return staging_for(self.config, self.distribution.longest, walked, room)

    def _staged_mask(self, row: Var, target: Architecture) -> Operand | None:
        """A mask of keys is computed once for all rows, unless its LDS would cost a workgroup."""
        term, key = self.weight.mask, self.weight.key
        if term is None or key not in term.variables or row in term.variables:
            return None
        term = converted(term, DType.F32) if term.dtype.is_float else term
        mask = Operand(term, row, key, 1, self.sums, target, Fragment(lambda _, slot: (0, slot), 4))
        without, needed = (self._staged_bytes([self.keys, self.values, *x]) for x in ([], [mask]))
        resident = min(target.lds_pool_bytes // without, _ENOUGH_WORKGROUPS)
        room = min(target.lds_bytes, target.lds_pool_bytes // max(resident, 1))
        return mask if needed <= room else None

    @property
    def _vectors(self) -> int:
        """That a thread keeps: each band has two of statistics beside its sums."""
        return self.sums.accumulators + 2 * self.sums.tiles_m

    def emit(self, kernel: Kernel) -> None:
        thread, lds, count = kernel.thread, kernel.allocate_lds(self.lds_bytes), self.sums.tiles_m
        softmax = Softmax(
            RowLayout(self.sums.unit, thread),
            Hardware(thread.architecture, DType.F32),
            self.masks.factor,
            bool(self.config.fast_exp2),
            self.weight.dtype,
        )

        def join(a: list[Value], b: list[Value]) -> list[Value]:
            pairs = zip(Band.split(a, count), Band.split(b, count))
            return Band.flattened([softmax.join(*pair) for pair in pairs])

        with self.distribution.segments(thread) as segment:
            corner = self._corner(segment.tile)
            bands = self._walk_keys(kernel, lds, softmax, corner, self._visible(corner, segment))
            is_last, state = constant(1), Band.flattened([softmax.finish(x) for x in bands])
            if kernel.partials is not None and kernel.flags is not None:
                lanes = self.sums.unit.d_slots
                partials = Partials(kernel.partials, self.distribution, self._vectors, lanes, join)
                is_last, state = partials.fix_up(segment, state, kernel.flags, lds)
            with thread.when(mask_of(is_last - 1)):
                zeros = self.weight.zero_hidden_rows
                sums = (softmax.normalised(band, zeros) for band in Band.split(state, count))
                self.epilogue.emit(kernel, lds, corner, [x for band in sums for x in band])

    def _corner(self, tile: Index) -> _Corner:
        items, column, rest = self.formulas.space[0].extent, tile % self.across, tile // self.across
        if self.weight.last_key is None:
            item, row = rest // self.down, rest % self.down
        else:
            # The last rows see the most keys. They start first, so that short tiles fill the tail.
            item, row = rest % items, self.down - 1 - rest // items
        places = item, row * self.config.m, column * self.values.rows
        return {**dict(zip(self.formulas.space, places)), self.weight.score.var: ZERO}

    def _visible(self, corner: _Corner, segment: Segment) -> Segment:
        """Without the tiles of keys that the causal rule hides from every row, but never empty."""
        if (last_key := self.masks.last_key(corner)) is None:
            return segment
        reached = last_key // self.config.n + 1 - segment.first
        return replace(segment, count=lesser(segment.count, reached).at_least(1))

    def _walk_keys(
        self, kernel: Kernel, lds: Lds, softmax: Softmax, corner: _Corner, segment: Segment
    ) -> list[Band]:
        count = self.sums.tiles_m
        fixed = [] if self.config.hold_queries else [self.queries]
        buffers = Buffers(lds, self.walked, self._staging(self.walked), fixed)
        pipeline = Pipeline(kernel, buffers)
        queries = self._staged(pipeline) if fixed else self._held(kernel, lds, corner)

        def use(keys: Slice, state: list[Value]) -> list[Value]:
            self.masks.request(kernel.evaluator, keys.corner)
            scores = self._multiply_keys(pipeline, keys, queries)
            scores = self.masks.apply(pipeline, keys, scores)
            width = self.scores.tiles_n
            steps = [
                softmax.step(band, scores[number * width : (number + 1) * width])
                for number, band in enumerate(Band.split(state, count))
            ]
            bands = self._multiply_values(pipeline, keys, softmax.rows, steps)
            if keys.overwriting:
                kernel.thread.barrier()
            for move in keys.overwriting:
                move()
            return Band.flattened(bands)

        state = Band.flattened([softmax.start(self.sums.tiles_n)] * count)
        return Band.split(
            pipeline.run(corner, self.weight.key, self.config.n, segment, state, use), count
        )

    def _staged(self, pipeline: Pipeline) -> _Queries:
        tiling, x = self.scores, self.queries
        wave = tiling.own_wave(pipeline.thread)
        rows = [tiling.corner(wave, i, 0)[0] for i in range(tiling.tiles_m)]
        return lambda k: [pipeline.buffers.read(x, ZERO, i, k, x.tile.fragment) for i in rows]

    def _held(self, kernel: Kernel, lds: Lds, corner: Mapping[Var, Index]) -> _Queries:
        x, depth, whole = (
            self.queries,
            self.queries.depth,
            Segment(ZERO, ZERO, constant(1), ZERO, 1),
        )
        pipeline = Pipeline(kernel, Buffers(lds, [x], staging_for(self.config, 1, [x], lds.size)))
        pipeline.run(corner, x.k, depth, whole, [], lambda _, none: none)
        places = map(constant, range(0, depth, self.scores.unit.k))
        fragments = {k: self._staged(pipeline)(k) for k in places}
        kernel.thread.barrier()
        return fragments.__getitem__

    def _multiply_keys(self, pipeline: Pipeline, keys: Slice, queries: _Queries) -> list[Value]:
        tiling, unit, x = self.scores, self.scores.unit, self.keys
        backend = pipeline.thread.backend

        def add(step: Index, scores: list[Value]) -> list[Value]:
            left = queries(step * unit.k)
            right = [
                pipeline.buffers.read(x, keys.step, constant(j), step * unit.k, x.tile.fragment)
                for j in range(0, tiling.config.n, unit.n)
            ]
            pairs = ((x, y) for x in left for y in right)
            return [
                multiply(backend, tiling.instruction, x, y, d) for (x, y), d in zip(pairs, scores)
            ]

        for moves in keys.moves.values():
            for move in moves:
                move()
        backend.keep_order()
        scores, steps = tiling.zeros(DType.F32), tiling.config.k // unit.k
        if unit.instruction == "fma" and not self.config.hold_queries:
            # Unrolled, LLVM would load all the operands at once, and spill.
            return pipeline.thread.loop(steps, scores, add)
        for step in range(steps):
            scores = add(constant(step), scores)
        return scores

    def _multiply_values(
        self,
        pipeline: Pipeline,
        keys: Slice,
        rows: RowLayout,
        steps: list[tuple[Band, list[Value]]],
    ) -> list[Band]:
        """`steps` has each band with its weights."""
        tiling, unit = self.sums, self.sums.unit
        backend = pipeline.thread.backend
        sums = [list(band.sums) for band, _ in steps]
        for operands in zip(*(rows.as_operands(weights) for _, weights in steps)):
            _, key, layout = operands[0]
            for j in range(tiling.tiles_n):
                column = constant(j * unit.n)
                right = pipeline.buffers.read(
                    self.values, keys.step, column, constant(key), Fragment(layout, unit.b_slots)
                )
                for band, (left, _, _) in zip(sums, operands):
                    band[j] = multiply(backend, tiling.instruction, left, right, band[j])
        sums = [settled(backend, unit, own) for own in sums]
        return [replace(band, sums=own) for (band, _), own in zip(steps, sums)]
