"""The software-pipelined loop along a sum: one slice is used while later ones are on their way."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice, product

from rocfuse.elements.index import ZERO, Index, Var, constant, mask_of
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.operands import Route
from rocfuse.lowering.tile.slices import Registers, Slice, Slices
from rocfuse.lowering.tile.staging import Buffers
from rocfuse.mlir import ir
from rocfuse.types.extents.symbolic import possibly, typical

_LONG_LOOP = 12
_MOST_UNROLLED = 4
Use = Callable[[Slice, list[Value]], list[Value]]


class Pipeline:
    """Each trip starts with a barrier, after which its slice is in LDS.

    In ping-pong, half of the waves run one barrier behind the others, so that one wave of a SIMD
    multiplies while another moves data. The user then places all the barriers, two of them between
    any accesses that conflict, and calls `land` two barriers before the end of a trip.
    """

    def __init__(self, kernel: Kernel, buffers: Buffers, *, ping_pong: bool = False) -> None:
        self.kernel, self.thread = kernel, kernel.thread
        self.buffers, self.staging = buffers, buffers.staging
        self.ping_pong = ping_pong and self.staging.stages > 1
        self._has_copies = any(x.route is Route.COPIED for x in buffers.memory)
        self._token: ir.Value | None = None
        kernel.holds_loads |= self.staging.register_sets > 1

    def land(self) -> None:
        """Close this trip's copies, and wait for those of the next slice."""
        self._commit()
        self._wait(self.staging.stages - 2)

    def run(
        self,
        corner: Mapping[Var, Index],
        var: Var,
        depth: int,
        segment: Segment,
        carried: list[Value],
        use: Use,
    ) -> list[Value]:
        """Run `carried = use(slice, carried)` for each slice, of `depth` values of `var`."""
        slices = Slices(self.kernel, self.buffers, corner, var, depth, segment)
        self._fetch_fixed(slices)
        if self.staging.is_whole:
            self._fetch_whole(slices)
            return self._loop(
                segment.count, carried, lambda n, sums: use(Slice(slices.corner_of(n), n), sums)
            )
        if self.staging.stages == 1:
            return self._loop(segment.count, carried, partial(self._unpipelined, slices, use))
        held = self._fill(slices)
        if self.ping_pong:
            self._wait(self.staging.stages - 2)
            self.thread.barrier()
            self._barrier_for_half(1)
        carried = self._pipelined(slices, use, held, carried)
        if self.ping_pong:
            self._barrier_for_half(0)
            self._commit()  # what the last trip started after `land`
        self._wait(0)  # before LDS is used for anything else
        return carried

    def _fetch_fixed(self, slices: Slices) -> None:
        for x in self.buffers.fixed:
            slices.fetch(x, ZERO)

    def _unpipelined(
        self, slices: Slices, use: Use, step: Index, carried: list[Value]
    ) -> list[Value]:
        requested = slices.request(step)
        if possibly(slices.segment.count.high > 1):
            self.thread.barrier()
        for x in self.buffers.operands:
            if x.route is not Route.VIA_REGISTERS:
                slices.fetch(x, step)
        slices.stash(step, requested)
        self._commit()
        self._wait(0)
        self.thread.barrier()
        return use(Slice(slices.corner_of(step), step), carried)

    def _fetch_whole(self, slices: Slices) -> None:
        """Bring every slice to LDS, while the sums take no registers yet."""
        steps, sets = [constant(n) for n in range(self.staging.buffers)], self.staging.register_sets
        requested = [slices.request(step) for step in steps[:sets]]
        for route, step, x in product((Route.COPIED, Route.STREAMED), steps, self.buffers.operands):
            if x.route is route:
                slices.fetch(x, step)
        for number, step in enumerate(steps):
            slices.stash(step, requested[number])
            if len(requested) < len(steps):
                requested.append(slices.request(steps[len(requested)]))
        self._commit()
        self._wait(0)
        self.thread.barrier()

    def _fill(self, slices: Slices) -> list[Registers]:
        """Start loading the first slices. Return the registers of the second and later ones."""
        requested = [slices.request(constant(n)) for n in range(self.staging.register_sets + 1)]
        for number in range(self.staging.stages - 1):
            for x in self.buffers.operands:
                if x.route is Route.COPIED or (x.route is Route.STREAMED and number == 0):
                    slices.fetch(x, constant(number))
            self._commit()
        slices.stash(ZERO, requested[0])
        return requested[1:]

    def _pipelined(
        self, slices: Slices, use: Use, held: list[Registers], carried: list[Value]
    ) -> list[Value]:
        thread, count, own = self.thread, slices.segment.count, len(carried)
        period = self._period(count)

        def trip(step: Index, number: int, state: list[Value], *, refills: bool) -> list[Value]:
            rest = iter(state[own:])
            registers = [{key: [*islice(rest, len(x))] for key, x in one.items()} for one in held]
            part = slices.slice_at(step, registers[number % len(held)], refills=refills)
            if not self.ping_pong:
                self._wait(self.staging.stages - 2)
                thread.barrier()
            results = use(part, state[:own])
            if not self.ping_pong:
                self._commit()
            return results + _flattened(registers)

        def trips(turn: Index, state: list[Value]) -> list[Value]:
            for number in range(period):
                state = trip(turn * period + number, number, state, refills=True)
            return state

        state = self._loop(count // period, carried + _flattened(held), trips)
        for number in range(period - 1):
            step, exists = count // period * period + number, mask_of(count % period - 1 - number)
            refills = number + 1 + len(held) < period - 1
            state = thread.branch(
                exists, state, partial(trip, step, number, state, refills=refills), state.copy
            )
        return state[:own]

    def _period(self, count: Index) -> int:
        """How far the loop is unrolled.

        Each set of registers needs a trip of its own, or they would be copied to each other. A long
        loop also gives one to each buffer, which makes all addresses in LDS constant.
        """
        sets = self.staging.register_sets
        whole = math.lcm(sets, *self.buffers.counts.values())
        is_long = typical(count.high) >= _LONG_LOOP and whole <= _MOST_UNROLLED
        return whole if is_long and not self.thread.backend.may_unroll_main_loops else sets

    def _loop(
        self, count: Index, carried: list[Value], body: Callable[[Index, list[Value]], list[Value]]
    ) -> list[Value]:
        may_unroll = self.thread.backend.may_unroll_main_loops
        return self.thread.loop(count, carried, body, may_unroll=may_unroll)

    def _barrier_for_half(self, half: int) -> None:
        """A workgroup's waves are dealt to the SIMDs in turn, so each SIMD gets both halves."""
        thread = self.thread
        own = thread.uniform_wave() // (thread.threads // thread.architecture.wave_size // 2)
        with thread.when(mask_of(own - half, half - own)):
            thread.barrier()

    def _commit(self) -> None:
        if self._has_copies:
            token = self.thread.backend.commit_copies()
            self._token = token if self._token is None else self._token

    def _wait(self, pending: int) -> None:
        if self._has_copies:
            self.thread.backend.wait_for_copies(self._token, pending)


def _flattened(sets: list[Registers]) -> list[Value]:
    return [value for registers in sets for values in registers.values() for value in values]
