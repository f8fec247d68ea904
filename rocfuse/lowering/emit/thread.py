"""One GPU thread's control flow and index arithmetic."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.index import (
    ZERO,
    Atom,
    DivMod,
    Index,
    Mask,
    Ramp,
    Var,
    constant,
    mask_of,
    never_holds,
)
from rocfuse.elements.value import Value, register_type, select
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.emit import stepping
from rocfuse.lowering.emit.reach import Reach
from rocfuse.lowering.emit.scalars import Scalars
from rocfuse.mlir import ir
from rocfuse.support.traversal import bottom_up
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.extremes import at_most
from rocfuse.types.extents.symbolic import Symbolic, least, possibly, surely

_MOST_GRID_THREADS = 2**32 - 1
"""A dispatch packet counts its threads in 32 bits."""
_NO_UNROLLING = "#llvm.loop_annotation<unroll = <disable = true>>"

Ending = TypeVar("Ending", bound=Callable[[], None])


class Thread:
    """Emits at the current insertion point, and remembers what is already in scope there."""

    def __init__(self, architecture: Architecture, threads: int, scalars: Scalars) -> None:
        self.architecture, self.scalars = architecture, scalars
        self.backend, self.threads = backend_for(architecture), threads
        self.grid, self.reach = 1, Reach()
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._endings: list[dict[Hashable, Any]] = [{}]
        self._ages: dict[Var, int] = {}
        self._uniform: set[Var] = set()
        """The variables that are the same in all lanes of a wave."""
        self._stepping: set[Var] = set()
        """The uniform variables that change from one loop iteration to the next."""
        self.id = self.bind("thread", threads, self._hardware_id("gpu.thread_id"))
        self.wave, self.lane = self.id // architecture.wave_size, self.id % architecture.wave_size

    # What is in scope.

    def recall(self, key: Hashable) -> Any:
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        return None

    def remember(self, key: Hashable, value: Any) -> None:
        self._scopes[-1][key] = value

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (known := self.recall(key)) is None:
            self.remember(key, known := make())
        return known

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """The block works out its own addresses, so that no earlier code has to hold on to them."""
        before, size = (self.id, self.wave, self.lane), self.architecture.wave_size
        own = self.backend.opaque(self.number(self.id), pinned=True)
        self.id = self.bind("thread", self.threads, own)
        self.wave, self.lane = self.id // size, self.id % size
        yield
        self.id, self.wave, self.lane = before

    def at_end(self, key: Hashable, make: Callable[[], Ending]) -> Ending:
        """The current block's own for `key`. It is called to emit the last code of that block."""
        endings = self._endings[-1]
        ending: Ending = endings[key] if key in endings else endings.setdefault(key, make())
        return ending

    def end(self, block: ir.Block) -> None:
        """Emits what was put off in the current block, ahead of its terminator."""
        for ending in self._endings[-1].values():
            with ir.InsertionPoint(block.operations[len(block.operations) - 1]):
                ending()

    # Index arithmetic.

    def bind(self, name: str, extent: int, value: Value, *, is_uniform: bool = False) -> Index:
        """A run-time value in `range(extent)`, as an index expression."""
        var = Var(f"{name}.{len(self._ages)}", extent)
        self._ages[var] = len(self._ages)
        self._uniform.update([var] * is_uniform)
        self.remember(var, value)
        return var.index

    def narrowed(self, index: Index, bound: int) -> Index:
        """`index`, for use where it is known to be in `range(bound)`."""
        if not index.factors or (surely(index.low >= 0) and surely(index.high < bound)):
            return index
        return self.renamed(index, bound)

    def renamed(self, index: Index, bound: int) -> Index:
        """`index`, which is in `range(bound)`, as one variable."""
        name = self.bind("narrow", bound, self.number(index), is_uniform=self.is_uniform(index))
        self._stepping.update(name.variables if self.steps(index) else ())
        self.reach.note_meaning(name, index)
        return name

    def is_uniform(self, x: Index | Atom) -> bool:
        return x.variables <= self._uniform

    def steps(self, x: Index | Atom) -> bool:
        """Whether it is the same in all lanes, and changes with a loop."""
        return self.is_uniform(x) and not self._stepping.isdisjoint(x.variables)

    def uniform_wave(self) -> Index:
        """`wave`, in a form that LLVM knows to be the same in all lanes."""

        def bound() -> Index:
            value = self.backend.uniform(self.number(self.wave, DType.I32))
            return self.bind("wave", self.wave.high + 1, value, is_uniform=True)

        wave: Index = self.once("uniform wave", bound)
        return wave

    def in_scalar_register(self, index: Index, bound: int) -> Index:
        """`index`, which is in `range(bound)` and the same in all lanes.

        LLVM computes some clamps on the vector unit. A buffer load that depends on one would then
        be put in a loop over its lanes' descriptors, and be waited for at once.
        """
        if not index.factors:
            return index
        value = self.backend.uniform(self.backend.opaque(self.number(index)))
        return self.bind("scalar", bound, value, is_uniform=True)

    def number(self, index: Index, dtype: DType | None = None) -> Value:
        """Sums wrap, so `dtype` need only hold the result; by default it is the least that does."""

        def missing(atom: Atom) -> list[Atom]:
            if isinstance(atom, Var) or self.recall(atom) is not None:
                return []
            return list(atom.of.factors)

        for atom in bottom_up(index.factors, missing):
            if not isinstance(atom, Var) and self.recall(atom) is None:
                self.remember(
                    atom, self._div_mod(atom) if isinstance(atom, DivMod) else self._ramp(atom)
                )
        return self._sum(index, dtype or self.scalars.counter_type(index.low, index.high))

    def _ramp(self, ramp: Ramp) -> Value:
        return self._sum(ramp.of, self.scalars.counter_type(ramp.of.low, ramp.of.high)).maximum(0)

    def _div_mod(self, div_mod: DivMod) -> Value:
        # With symbols, a divisor can exceed all that it divides in a narrow kernel.
        scalars, modulus = self.scalars, 1 if div_mod.modulus is None else div_mod.modulus
        ends = (div_mod.of.high, div_mod.divisor, modulus)
        dtype = max((scalars.counter_type(0, end) for end in ends), key=lambda dtype: dtype.bits)
        value = self._sum(div_mod.of, dtype)
        if possibly(div_mod.divisor != 1):
            value = scalars.quotient(value, div_mod.divisor)
        if div_mod.modulus is not None:
            value = scalars.remainder(value, div_mod.modulus)
        return convert(value, scalars.counter_type(div_mod.low, div_mod.high))

    def _sum(self, index: Index, dtype: DType) -> Value:
        # Oldest variables first, so that partial sums are shared and can leave loops.
        atoms = sorted(index.factors, key=lambda atom: max(self._ages[v] for v in atom.variables))
        total: Value | None = None
        key: tuple[Any, ...] = (dtype,)
        for atom in atoms:
            factor = index.factors[atom]
            key += (atom, factor)
            if (known := self.recall(key)) is None:
                part = convert(self.recall(atom), dtype)
                part = part if factor == 1 else part * self.scalars.value(factor, dtype)
                self.remember(key, known := part if total is None else total + part)
            total = known
        if total is None:
            return self.scalars.value(index.constant, dtype)
        return total if index.constant == 0 else total + self.scalars.value(index.constant, dtype)

    def holds(self, mask: Mask) -> Value:
        if not mask or never_holds(mask):
            return Value.constant(not mask, DType.I1)
        own = tuple(c for c in mask if not self.is_uniform(c))
        tabulated = own if stepping.tabulate(own, self.steps) else ()
        tests = [
            self.once((c, "holds"), lambda c=c: self.number(c) >= 0)  # type: ignore[misc]
            for c in mask
            if c not in tabulated
        ]
        tests += [self.sign_of(tabulated) >= 0] if tabulated else []
        result: Value = reduce(Value.__and__, tests)
        return result

    def as_mask(self, condition: Value) -> Mask:
        return mask_of(self.bind("holds", 2, convert(condition, DType.I32)) - 1)

    def sign_of(self, mask: Mask) -> Value:
        """An i32 that is negative exactly where `mask` fails."""
        if table := stepping.tabulate(mask, self.steps):
            words = (
                select(self.holds(kept), 0, Value.constant(bits, DType.I32))
                for kept, bits in table.failures
            )
            word = reduce(Value.__or__, words, Value.constant(0, DType.I32))
            # Past the end of its loop, where the answer is of no use, the entry can be any number.
            return word << (self.number(table.entry, DType.I32) & stepping.TABLE_BITS - 1)
        moving = tuple(c for c in mask if any(map(self.steps, c.factors)))
        numbers = [self.number(c) for c in moving]
        signs = [x if x.dtype is DType.I32 else convert(x >> 32, DType.I32) for x in numbers]
        if staying := tuple(c for c in mask if c not in moving):
            signs.append(select(self.holds(staying), 0, Value.constant(-1, DType.I32)))
        return reduce(Value.__or__, signs)

    # Control flow.

    @contextmanager
    def when(self, mask: Mask) -> Iterator[None]:
        if not mask:
            yield
            return
        op = ir.Operation.create("scf.if", [], [self.holds(mask).ssa], regions=2)
        with self._inside(op.regions[0].blocks.append()):
            yield
            mlir.create("scf.yield")

    @contextmanager
    def below(self, index: Index, bound: int) -> Iterator[Index]:
        """Runs the block only where `index < bound`, and gives it an index that knows so."""
        with self.when(mask_of(bound - 1 - index)):
            yield self.narrowed(index, bound)

    def either(self, mask: Mask, then: Callable[[], Any], otherwise: Callable[[], Any]) -> None:
        self.branch(mask, (), lambda: then() or (), lambda: otherwise() or ())

    def branch(
        self,
        mask: Mask,
        like: Sequence[Value],
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """Runs one of two branches, each giving values of the types of `like`."""
        if not mask or never_holds(mask):
            return list((otherwise if mask else then)())
        types = [value.ssa.type for value in like]
        op = ir.Operation.create("scf.if", types, [self.holds(mask).ssa], regions=2)
        for region, emit in zip(op.regions, (then, otherwise)):
            with self._inside(region.blocks.append()):
                mlir.create("scf.yield", [value.ssa for value in emit()])
        return [Value(ssa, v.dtype, v.lanes) for ssa, v in zip(op.results, like)]

    def loop(
        self,
        count: Index | int,
        carried: Sequence[Value],
        body: Callable[[Index, list[Value]], Sequence[Value]],
        *,
        may_unroll: bool = True,
    ) -> list[Value]:
        """`carried = body(step, carried)` for each step below `count`."""
        count = ZERO + count
        if surely(count.high <= 0):
            return list(carried)
        if count == constant(1):
            return list(body(ZERO, list(carried)))
        op, step, inside = self._for(count, carried)
        if not may_unroll:
            op.attributes["loop_annotation"] = ir.Attribute.parse(_NO_UNROLLING)
        with self._inside(mlir.body_of(op)):
            results = body(self._step(count, step), inside)
            mlir.create("scf.yield", [value.ssa for value in results])
        return [Value(ssa, v.dtype, v.lanes) for ssa, v in zip(op.results, carried)]

    @contextmanager
    def repeat(self, count: int) -> Iterator[Index]:
        """A loop that carries nothing. `count` is at least 1."""
        if count == 1:
            yield ZERO
            return
        op, step, _ = self._for(ZERO + count, ())
        with self._inside(mlir.body_of(op)):
            yield self._step(ZERO + count, step)
            mlir.create("scf.yield")

    def repeat_while(
        self,
        body: Callable[[list[Value]], tuple[Value, Sequence[Value]]],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """Runs `body` until the first value that it gives is false, and gives the others.

        It is passed `carried` at first, and then as many of those others.
        """
        # The loop's result types are known only once its body has been emitted.
        draft = ir.Operation.create("scf.while", regions=2)
        with self._inside(before := draft.regions[0].blocks.append(*(v.ssa.type for v in carried))):
            again, values = body([replace(v, ssa=x) for v, x in zip(carried, before.arguments)])
            mlir.create("scf.condition", [again.ssa, *(value.ssa for value in values)])
        types = [value.ssa.type for value in values]
        op = ir.Operation.create("scf.while", types, [value.ssa for value in carried], regions=2)
        before.append_to(op.regions[0])
        draft.erase()
        with ir.InsertionPoint(after := op.regions[1].blocks.append(*types)):
            mlir.create("scf.yield", list(after.arguments)[: len(carried)])
        return [Value(ssa, v.dtype, v.lanes) for ssa, v in zip(op.results, values)]

    @contextmanager
    def tiles(self, count: int, most: int | None = None) -> Iterator[Index]:
        """Runs the block once for each of `count` tiles, on at most `most` workgroups.

        The grid is for any length of a cache, so some workgroups may have no tile.
        """
        room = at_most(count, self.scalars.lengths)
        limit = min(_MOST_GRID_THREADS // self.threads, 2**31 - 1, most or 2**31)
        fits = surely(room <= limit) if most else self.scalars.is_small(room <= limit)
        rounds = 1 if fits else -(-count // limit)
        if fits:
            self.grid = 1 if room == 0 else room
        elif most or isinstance(count, Symbolic):
            self.grid = least(room, limit)
        else:
            self.grid = -(-count // rounds)  # so that the rounds are about equal
        workgroup = self.bind(
            "workgroup", self.grid, self._hardware_id("gpu.block_id"), is_uniform=True
        )
        self.reach.workgroup = next(iter(workgroup.variables), None)
        if rounds == 1 and room == count:
            yield workgroup
            return
        if rounds == 1:
            with self.below(workgroup, count) as tile:
                yield tile
            return
        with self.repeat(rounds) as turn:
            with self.below(turn * self.grid + workgroup, count) as tile:
                yield tile
            self.barrier()

    def _step(self, count: Index, counter: Value) -> Index:
        step = self.bind("step", count.high, counter, is_uniform=self.is_uniform(count))
        self._stepping.update(step.variables & self._uniform)
        return step

    def _for(
        self, count: Index, carried: Sequence[Value]
    ) -> tuple[ir.Operation, Value, list[Value]]:
        counter = self.scalars.counter_type(0, count.high)
        bounds = [self.number(ZERO + bound, counter).ssa for bound in (0, count, 1)]
        types = [value.ssa.type for value in carried]
        op = ir.Operation.create("scf.for", types, bounds + [v.ssa for v in carried], regions=1)
        step, *rest = op.regions[0].blocks.append(register_type(counter), *types).arguments
        inside = [Value(ssa, v.dtype, v.lanes) for ssa, v in zip(rest, carried)]
        return op, Value(step, counter), inside

    @contextmanager
    def _inside(self, block: ir.Block) -> Iterator[None]:
        self._scopes.append({})
        self._endings.append({})
        with ir.InsertionPoint(block):
            yield
        self.end(block)
        self._endings.pop()
        self._scopes.pop()

    # Working with other threads.

    def barrier(self, *, orders_global_memory: bool = False) -> None:
        """Wait for the whole workgroup. By default only accesses to LDS are ordered by it."""
        self.backend.barrier(lds_only=not orders_global_memory)

    def in_any_lane(self, condition: Value) -> Mask:
        """Holds in all lanes of a wave, if `condition` does in one."""
        found = convert(self.backend.in_any_lane(condition), DType.I32)
        return mask_of(self.bind("any", 2, found, is_uniform=True) - 1)

    def exchange(self, x: Value, distance: int) -> Value:
        """`x` from the lane whose number differs from this one's by the bit `distance`."""
        if x.dtype.bits == 16 and x.lanes % 4 == 0:
            return self.exchange(x.regrouped(DType.I32), distance).regrouped(x.dtype)
        if x.lanes > 1:
            return Value.join([self.exchange(element, distance) for element in x.elements()])
        if x.dtype.bits == 64:
            bits = x.bitcast(DType.UI64)
            low, high = (
                self.exchange(convert(h, DType.UI32), distance) for h in (bits, bits >> 32)
            )
            return (convert(high, DType.UI64) << 32 | convert(low, DType.UI64)).bitcast(x.dtype)
        if x.dtype.bits < 32:
            wide = DType.F32 if x.dtype.is_float else DType.I32
            return convert(self.exchange(convert(x, wide), distance), x.dtype)
        return self.backend.shuffle(x, distance)

    @staticmethod
    def _hardware_id(name: str) -> Value:
        along_x = ir.Attribute.parse("#gpu<dim x>")
        index = mlir.create(name, (), ir.IndexType.get(), dimension=along_x)
        return Value(
            mlir.create("arith.index_castui", [index], register_type(DType.I32)), DType.I32
        )
