"""Attention's workgroups: which queries each takes, what it keeps in LDS, and its results."""

import math
from collections.abc import Mapping
from dataclasses import replace

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.index import ZERO, Index, Var, constant, lesser, mask_of
from rocfuse.elements.terms import Dot, SoftmaxWeight, Term
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.formulas import product_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.kernel import Kernel, require_lds
from rocfuse.lowering.emit.memory import Lds, LoadPolicy
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.attention.hidden_keys import HiddenKeys
from rocfuse.lowering.families.attention.key_loop import KeyLoop, Queries
from rocfuse.lowering.families.attention.masks import Masks, MasksPastDiagonal, staged_form
from rocfuse.lowering.families.attention.softmax import LIFTS, Band, Softmax
from rocfuse.lowering.families.attention.tiling import causal_place, tilings_of
from rocfuse.lowering.families.attention.wide_loop import WideLoop
from rocfuse.lowering.tile import subnormals
from rocfuse.lowering.tile.distribution import Segment, SplitK
from rocfuse.lowering.tile.epilogue import Epilogue
from rocfuse.lowering.tile.lds_tile import Fragment
from rocfuse.lowering.tile.operands import Operand
from rocfuse.lowering.tile.partials import Partials, workspace_for
from rocfuse.lowering.tile.pipeline import Pipeline
from rocfuse.lowering.tile.staging import Buffers, Staging, staging_for
from rocfuse.lowering.tile.tiling import Tiling
from rocfuse.targets.architectures import SIMDS, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import surely

_ENOUGH_WAVES = 3
"""The waves to aim for on one SIMD. Registers rarely allow more."""
_Corner = dict[Var, Index]


class Attention(Schedule):
    def __init__(
        self, graph: KernelGraph, config: AttentionConfig, target: Architecture, fast: bool
    ) -> None:
        """`config` says which exp2 it wants."""
        self.config, self.target, self.card = config, target, typical_gpu(target.name)
        self.formulas, dot = product_formulas(graph)
        assert isinstance(dot.a, SoftmaxWeight)
        self.weight, (batch, m, n) = dot.a, self.formulas.space
        score, key = self.weight.score, dot.var
        self.tilings = tilings_of(config, score.var.extent, n.extent, self.weight.dtype, target)
        scores, sums, rows = self.tilings.scores, self.tilings.sums, self.tilings.rows
        self.sums, self.threads, unit = sums, sums.threads, scores.unit
        left, right = Fragment(unit.a, unit.a_slots), Fragment(unit.b, unit.b_slots)
        self.is_guarded = subnormals.needs_guard(self.weight.dtype, target, fast)
        first = subnormals.guarded_by_nan if self.is_guarded else None
        second = subnormals.guarded if self.is_guarded else None
        self.queries = Operand(score.a, m, score.var, config.m, scores, target, left, first)
        self.keys = Operand(score.b, key, score.var, config.n, scores, target, right, first)
        whole = replace(sums, config=replace(sums.config, k=config.n))
        self.values = Operand(dot.b, n, key, sums.config.n, whole, target, rows.values, second)
        self.loads = LoadPolicy.of(config.buffer_ops)

        self.down, self.across = ceil_div(m.extent, config.m), ceil_div(n.extent, self.values.rows)
        tiles, slices = batch.extent * self.down * self.across, ceil_div(key.extent, config.n)
        self.distribution = self._distribution(tiles, slices)
        self.room = self._room()
        self.masks = Masks(self.weight, m, self.tilings, self._staged_masks(m, whole))
        self.walked = [self.keys, self.values, *self.masks.staged.values()]
        staged = self._staged_bytes(self.walked, self.room)
        ending_bytes, partials = self._plan_ending(dot, staged)
        self.lds_bytes = max(staged, ending_bytes)
        require_lds(self.lds_bytes, target)
        if self.distribution.most_parts > 1:
            self.workspace = workspace_for(self.distribution, partials * self.threads, DType.F32)

    def _distribution(self, tiles: int, slices: int) -> SplitK:
        return SplitK(tiles, slices, self.config.split_k, self.config.workgroups)

    def _plan_ending(self, dot: Dot, staged: int) -> tuple[int, int]:
        """The LDS that the results pass through, and the numbers that a thread has of a part."""
        self.epilogue = self._epilogue(dot, staged)
        return self.epilogue.lds_tile.bytes, self._vectors * self.sums.unit.d_slots

    def _room(self) -> int:
        """The most LDS that a workgroup can have without keeping a useful one out."""
        least, pool = self._staged_bytes([self.keys, self.values], 0), self.target.lds_pool_bytes
        resident = min(pool // least, ceil_div(_ENOUGH_WAVES * SIMDS, self.config.waves))
        return min(self.target.lds_bytes, pool // max(resident, 1))

    def _staging(self, walked: list[Operand], room: int) -> Staging:
        room -= 0 if self.config.hold_queries else self.queries.tile.bytes
        return staging_for(self.config, self.distribution.longest, walked, room)

    def _staged_bytes(self, walked: list[Operand], room: int) -> int:
        parts = self._staging(walked, room).lds_bytes, self.queries.tile.bytes
        return max(parts) if self.config.hold_queries else sum(parts)

    def _staged_masks(self, row: Var, tiling: Tiling) -> dict[Term, Operand]:
        """A mask of keys is computed once for all rows, unless its LDS would cost a workgroup."""
        key, staged = self.weight.key, dict[Term, Operand]()
        in_a_row = Fragment(lambda _, slot: (0, slot), 4)
        for term in filter(None, (self.weight.mask, self.weight.keep)):
            if key in term.variables and row not in term.variables:
                mask = Operand(staged_form(term), row, key, 1, tiling, self.target, in_a_row)
                walked = [self.keys, self.values, *staged.values(), mask]
                staged |= {term: mask} if self._staged_bytes(walked, 0) <= self.room else {}
        return staged

    def _epilogue(self, dot: Dot, staged: int) -> Epilogue:
        """Build an epilogue over as many columns as fit in the LDS that the keys have freed."""
        sums = self.sums
        for count in (n for n in range(sums.tiles_n, 0, -1) if sums.tiles_n % n == 0):
            block = replace(sums, config=replace(sums.config, n=count * sums.unit.n))
            epilogue = Epilogue(self.formulas, dot, block, self.target, staged)
            if epilogue.lds_tile.bytes <= staged:
                break
        return epilogue

    @property
    def _vectors(self) -> int:
        """The vectors that a thread keeps: its sums, and two of statistics for each band."""
        return self.sums.accumulators + 2 * self.sums.tiles_m

    @property
    def _chiplets(self) -> int:
        """Causal tiles differ in length, so a chiplet cannot simply take a stretch of them."""
        return self.card.chiplets if self.weight.last_key is None else 1

    def _softmax(self, thread: Thread) -> Softmax:
        return Softmax(
            thread,
            self.tilings.rows,
            self.masks.factor,
            bool(self.config.fast_exp2),
            self.weight.dtype,
            has_one_step=surely(self.distribution.longest <= 1),
        )

    def emit(self, kernel: Kernel) -> None:
        thread, lds, count = kernel.thread, kernel.allocate_lds(self.lds_bytes), self.sums.tiles_m
        softmax = self._softmax(thread)

        def join(a: list[Value], b: list[Value]) -> list[Value]:
            pairs = zip(Band.split(a, count), Band.split(b, count))
            return Band.flattened([softmax.join(*pair) for pair in pairs])

        with self.distribution.segments(thread, self._chiplets) as segment:
            corner = self._corner(thread, segment.tile)
            visible = self._visible(thread, corner, segment)
            bands = self._walk_visible_keys(kernel, lds, corner, softmax, visible)
            is_last, state = constant(1), Band.flattened([softmax.finish(x) for x in bands])
            if kernel.partials is not None and kernel.flags is not None:
                lanes = self.sums.unit.d_slots
                partials = Partials(kernel.partials, self.distribution, self._vectors, lanes, join)
                is_last, state = partials.fix_up(segment, state, kernel.flags, lds)
            with thread.when(mask_of(is_last - 1)):
                bands = Band.split(state, count)
                if self.weight.last_key is not None and self.weight.fill > -math.inf:
                    bands = self._with_hidden_keys(kernel, lds, corner, softmax, bands)
                sums = [softmax.normalised(band, self.weight) for band in bands]
                self._store(kernel, lds, corner, sums)

    def _store(self, kernel: Kernel, lds: Lds, corner: _Corner, bands: list[list[Value]]) -> None:
        n, count = self.epilogue.n, self.epilogue.tiling.tiles_n
        for first in range(0, self.sums.tiles_n, count):
            moved = {**corner, n: corner[n] + first * self.sums.unit.n}
            sums = [x for band in bands for x in band[first : first + count]]
            self.epilogue.emit(kernel, lds, moved, sums)

    def _corner(self, thread: Thread, tile: Index) -> _Corner:
        items, column, rest = self.formulas.space[0].extent, tile % self.across, tile // self.across
        if self.weight.last_key is None:
            item, row = rest // self.down, rest % self.down
        else:
            item, row = causal_place(thread, rest, items, self.down, self.card)
        places = item, row * self.config.m, column * self.values.rows
        return {**dict(zip(self.formulas.space, places)), self.weight.score.var: ZERO}

    def _visible(self, thread: Thread, corner: _Corner, segment: Segment) -> Segment:
        """Skip the tiles of keys that causality hides from every row, but keep at least one."""
        if (last_key := self.masks.last_key(corner)) is None:
            return segment
        reached = last_key // self.config.n + 1 - segment.first
        last = lesser(segment.count, reached).at_least(1) - 1
        return replace(segment, count=thread.in_scalar_register(last, last.high + 1) + 1)

    def _walk_visible_keys(
        self, kernel: Kernel, lds: Lds, corner: _Corner, softmax: Softmax, segment: Segment
    ) -> list[Band]:
        thread, count, dtype = kernel.thread, self.sums.tiles_m, self.weight.dtype
        gain = subnormals.gain(dtype) if self.is_guarded else 1
        masks = replace(self.masks, gain=gain**2)
        lifted = replace(softmax, factor=masks.factor, lift=LIFTS[dtype] if self.is_guarded else 0)
        loop = self._key_loop(kernel, lds, corner, lifted, masks)
        start = [softmax.start(self.sums.tiles_n)] * count
        bands = loop.run(corner, segment, start)
        if not self.is_guarded:
            return bands

        def again(state: list[Value]) -> list[Value]:
            with thread.afresh():
                wide = self._wide_loop(kernel, softmax, self.masks)
                return Band.flattened(wide.run(corner, segment, Band.split(state, count)))

        down = 2.0**-lifted.lift
        bands = [x.scaled(masks.factor / softmax.factor, down, down / gain) for x in bands]
        when = subnormals.any_spoiled(thread, [x for b in bands for x in (*b.sums, b.total)])
        state = subnormals.redone(thread, when, Band.flattened(bands), Band.flattened(start), again)
        return Band.split(state, count)

    def _with_hidden_keys(
        self, kernel: Kernel, lds: Lds, corner: _Corner, softmax: Softmax, bands: list[Band]
    ) -> list[Band]:
        """Takes in the keys past the diagonal too, unless their fill leaves them no weight."""
        thread, state = kernel.thread, Band.flattened(bands)
        masks = MasksPastDiagonal(self.weight, self.masks.row, self.tilings, {})
        hidden = HiddenKeys(kernel, lds, masks, self.queries, self.keys, corner)
        bands = [softmax.resumed(band, self.masks.late_scale) for band in bands]

        def walk() -> list[Value]:
            thread.barrier()
            own = replace(softmax, factor=masks.factor, has_one_step=False)
            loop = (
                self._wide_loop(kernel, own, masks)
                if self.is_guarded
                else self._key_loop(kernel, lds, corner, own, masks)
            )
            walked = loop.run(corner, hidden.segment(), bands)
            return Band.flattened([own.finish(band) for band in walked])

        def check() -> list[Value]:
            with thread.afresh():
                largest = [self.tilings.rows.per_slot(band.largest) for band in bands]
                return thread.branch(hidden.may_weigh(largest), state, walk, state.copy)

        return Band.split(thread.branch(hidden.exist, state, check, state.copy), len(bands))

    def _key_loop(
        self, kernel: Kernel, lds: Lds, corner: _Corner, softmax: Softmax, masks: Masks
    ) -> KeyLoop:
        """The loop past the diagonal seldom runs, so it is kept short and is not pipelined."""
        walked, staging = self.walked, self._staging(self.walked, self.room)
        if isinstance(masks, MasksPastDiagonal):
            walked = [self.keys, self.values]
            staging = staging_for(self.config, 1, walked, self.room)
        fixed = [] if self.config.hold_queries else [self.queries]
        buffers = Buffers(lds, walked, staging, fixed)
        pipeline = Pipeline(kernel, buffers, ping_pong=self.config.ping_pong == 1)
        queries = self._staged(pipeline) if fixed else self._held(kernel, lds, corner)
        return KeyLoop(pipeline, self.tilings, masks, softmax, queries, self.keys, self.values)

    def _wide_loop(self, kernel: Kernel, softmax: Softmax, masks: Masks) -> WideLoop:
        size, extents = self.sums.unit.n, (self.keys.k.extent, self.values.row.extent)
        config = replace(self.config, n=size * self.config.layers, kpack=1, instruction_size=size)
        tilings = tilings_of(config, *extents, self.weight.dtype, self.target)
        tilings = replace(tilings, own_keys=self.tilings.own_keys)
        masks = replace(masks, tilings=tilings, staged={})
        softmax = replace(softmax, rows=tilings.rows, has_one_step=False)
        return WideLoop(kernel.evaluator, masks, softmax, self.queries, self.keys, self.values)

    def _staged(self, pipeline: Pipeline) -> Queries:
        tiling, x = self.tilings.scores, self.queries
        wave = tiling.own_wave(pipeline.thread)
        rows = [tiling.corner(wave, i, 0)[0] for i in range(tiling.tiles_m)]
        return lambda k: [pipeline.buffers.read(x, ZERO, i, k, x.tile.fragment) for i in rows]

    def _held(self, kernel: Kernel, lds: Lds, corner: Mapping[Var, Index]) -> Queries:
        x, one_slice = self.queries, Segment(ZERO, ZERO, constant(1), ZERO, 1)
        pipeline = Pipeline(kernel, Buffers(lds, [x], staging_for(self.config, 1, [x], lds.size)))
        pipeline.run(corner, x.k, x.depth, one_slice, [], lambda _, none: none)
        places = map(constant, range(0, x.depth, self.sums.unit.k))
        fragments = {k: self._staged(pipeline)(k) for k in places}
        kernel.thread.barrier()
        return fragments.__getitem__
