"""The loop in which a workgroup claims tasks from a table, and runs the phase that each names.

`runtime/persistent/table.py` describes the table, and why no wait can last for ever.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, Mask, constant, mask_of
from rocfuse.elements.value import Value, register_type, select
from rocfuse.lowering.backends.backend import element_pointer
from rocfuse.lowering.emit.counters import POINTER_TYPE, Counters
from rocfuse.lowering.emit.kernel import UNKNOWN_SIZE, declare, new_function
from rocfuse.lowering.emit.memory import Lds, Memory, buffer_type
from rocfuse.lowering.emit.scalars import Scalars
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.persistent.phase import PhaseBody
from rocfuse.mlir import ir
from rocfuse.runtime.format.tasks import (
    FLAGS_TO_A_COUNTER,
    LEAVERS,
    NO_COUNTER,
    TICKETS,
    Argument,
    Field,
    Moment,
)
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType

_MOST_ENTRIES = 2**24
"""A bound on the tasks, the values and the counters of a table, so that 32 bits can count them."""
_MOST_WORKGROUPS = 2**16
_ARRAYS = {
    Argument.TASKS: (DType.I32, _MOST_ENTRIES * len(Field)),
    Argument.VALUES: (DType.I64, _MOST_ENTRIES),
    Argument.MEMORY: (DType.I8, 2**64),
    Argument.ROWS: (DType.I64, _MOST_ENTRIES),
    Argument.LOG: (DType.I64, _MOST_ENTRIES * len(Moment)),
}
_TASK_BYTES = len(Field) * DType.I32.bytes


@dataclass(frozen=True)
class Member:
    """A kernel that becomes a phase."""

    target_ir: str
    early: Container[int]
    """The positions of the arguments that no earlier phase writes."""
    passed: Container[int]
    """The positions of those that may be among the passed buffers."""


@dataclass(frozen=True)
class Shell:
    name: str
    target: Architecture
    threads: int
    lds_bytes: int
    """The most that any member needs."""
    passed: int
    """How many addresses it is passed."""
    waves_per_eu: int


def persistent_module(shell: Shell, members: Sequence[Member]) -> tuple[ir.Operation, int]:
    """A new module with the kernel in the target's ops, and the dynamic LDS that it needs."""
    module = ir.Module.create()
    types = [buffer_type(*array) for array in _ARRAYS.values()] + [ir.Type.parse(POINTER_TYPE)] * 2
    types += [register_type(DType.I32)] * (len(Argument) - len(types))
    types += [register_type(DType.I64)] * shell.passed
    with ir.InsertionPoint(module.body):
        function = new_function(shell.name, types, shell.target, shell.threads)
    with ir.InsertionPoint(entry := mlir.body_of(function)):
        thread = Thread(shell.target, shell.threads, Scalars(entry, True, {}))
        lds = Lds(thread, function.parent, max(shell.lds_bytes, _TASK_BYTES))
        _Worker(thread, list(entry.arguments), lds, members).emit()
        mlir.create("gpu.return")
    marks = [[UNKNOWN_SIZE] if n in _ARRAYS else [] for n in range(len(types))]
    for constants in (Argument.TASKS, Argument.VALUES):
        marks[constants].append("llvm.noalias")
    dynamic = lds.size if lds.is_dynamic else 0
    hints = thread.backend.occupancy_hints(shell.threads, shell.waves_per_eu, dynamic, True)
    declare(function, marks, hints)
    return module.operation, dynamic


class _Worker:
    """The first wave waits and signals. The last one claims, so that neither holds up the other."""

    def __init__(
        self, thread: Thread, arguments: list[ir.Value], lds: Lds, members: Sequence[Member]
    ) -> None:
        self.thread, self.lds, self.members = thread, lds, members
        self.arrays = {n: Memory(thread, arguments[n], *array) for n, array in _ARRAYS.items()}
        self.counters = Counters(thread, arguments[Argument.COUNTERS])
        self.null = arguments[Argument.NULL]
        self.numbers = {n: Value(arguments[n], DType.I32) for n in Argument if n > Argument.NULL}
        self.passed = [Value(x, DType.I64) for x in arguments[len(Argument) :]]
        self.mailbox = lds.view(0, DType.I32, len(Field))
        """Between two tasks, the next one is handed round in LDS."""
        self.is_first = mask_of(thread.id * -1)
        self.is_last = mask_of(thread.id - (thread.threads - 1))
        self.row = thread.workgroup(_MOST_WORKGROUPS) * len(self.passed)

    def emit(self) -> None:
        thread, ticket = self.thread, self._claim()
        with thread.when(self.is_first):
            for number, address in enumerate(self.passed):
                self.arrays[Argument.ROWS].store_vector(address, self.row + number)
        thread.repeat_while(lambda carried: self._turn(*carried), [ticket])
        self._leave()

    def _turn(self, ticket: Value) -> tuple[Value, list[Value]]:
        thread, task = self.thread, self._fetch(ticket)

        def run() -> list[Value]:
            self._stamp(task, Moment.CLAIMED)
            following = self._dispatch(task, range(len(self.members)))
            self._stamp(task, Moment.DONE)
            self._signal(task)
            return [following]

        is_task = task[Field.KIND] >= 0
        return is_task, thread.branch(thread.as_mask(is_task), [ticket], run, lambda: [ticket])

    def _claim(self) -> Value:
        """Only the last thread gets the ticket, and nothing waits for it until `_fetch`."""
        one = Value.constant(1, DType.I32)
        return self.thread.branch(
            self.is_last, [one], lambda: [self.counters.add(_place(TICKETS), one)], lambda: [one]
        )[0]

    def _fetch(self, ticket: Value) -> list[Value]:
        thread = self.thread
        with thread.when(self.is_last):
            number = self._index(ticket.minimum(self.numbers[Argument.TASK_COUNT]))
            fields = self.arrays[Argument.TASKS].load_vector(number * len(Field), len(Field))
            self.mailbox.store_vector(fields, ZERO)
        thread.barrier(orders_global_memory=bool(self.passed))
        task = [*map(thread.backend.uniform, self.mailbox.load_vector(ZERO, len(Field)).elements())]
        thread.barrier()
        return task

    def _dispatch(self, task: list[Value], kinds: range) -> Value:
        if len(kinds) == 1:
            return self._run(self.members[kinds[0]], task)
        kind, half = task[Field.KIND], len(kinds) // 2
        return self.thread.branch(
            self.thread.as_mask(kind < kinds[half]),
            [kind],
            lambda: [self._dispatch(task, kinds[:half])],
            lambda: [self._dispatch(task, kinds[half:])],
        )[0]

    def _run(self, member: Member, task: list[Value]) -> Value:
        thread, source = self.thread, parse_generic(member.target_ir, ir.Context.current)
        [function] = (x for x in mlir.ops_within(source.operation) if x.name == "gpu.func")
        body, first = PhaseBody(function, thread), self._index(task[Field.VALUES], is_uniform=True)
        words = [self.arrays[Argument.VALUES].load(first + n) for n in range(len(body.argument_types))]
        words = [self._looked_up(x) if n in member.passed else x for n, x in enumerate(words)]
        # It adds 0. But LLVM would work out every phase's addresses before the loop, and hold them.
        own = thread.number(thread.id) + task[Field.NUMBER].apply("arith.shrui", 31)
        own = own.apply("arith.remui", thread.threads)
        arguments = list(map(self._argument, words, body.argument_types))
        body.bind(arguments, member.early, task[Field.TILE], own, self.lds)
        return body.emit(partial(self._wait, task, self._awaited(task)))

    def _looked_up(self, word: Value) -> Value:
        thread = self.thread

        def passed() -> list[Value]:
            number = thread.bind("passed", len(self.passed), convert(word, DType.I32))
            halves = self.arrays[Argument.ROWS].load(self.row + number).regrouped(DType.I32)
            return [Value.join([*map(thread.backend.uniform, halves.elements())]).regrouped(word.dtype)]

        is_passed = thread.as_mask(word.bitcast(DType.UI64) < len(self.passed))
        return thread.branch(is_passed, [word], passed, lambda: [word])[0]

    def _argument(self, word: Value, wanted: ir.Type) -> ir.Value:
        if isinstance(wanted, ir.IntegerType):
            return convert(word, DType.I32 if wanted.width == 32 else DType.I64).ssa
        if isinstance(wanted, ir.MemRefType):
            start = mlir.create("arith.index_cast", [word.ssa], ir.IndexType.get())
            return mlir.create("memref.view", [self.arrays[Argument.MEMORY].memref, start], wanted)
        return element_pointer(self.null, word.apply("arith.shrui", 2).ssa, DType.I32)

    def _awaited(self, task: list[Value]) -> tuple[Mask, Value]:
        """The threads that poll, and each one's wait."""
        thread, zero = self.thread, Value.constant(0, DType.I64)
        polls = mask_of(self._index(task[Field.WAIT_COUNT]) - 1 - thread.id)
        place = self._index(task[Field.WAITS]) + thread.id
        load = self.arrays[Argument.VALUES].load
        return polls, thread.branch(polls, [zero], lambda: [load(place)], lambda: [zero])[0]

    def _wait(self, task: list[Value], awaited: tuple[Mask, Value], has_work: bool) -> Value:
        """Give the next ticket. Claimed any earlier, it could be for a tile that is ready now."""
        thread, (polls, wait) = self.thread, awaited
        with thread.when(() if has_work else thread.as_mask(task[Field.TILE].equals(0))):
            counter, count = (convert(x, DType.I32) for x in (wait, wait >> 32))
            self.counters.wait(polls, _place(self._index(counter)), count)
        if has_work:
            self._stamp(task, Moment.WOKEN)
        return self._claim()

    def _signal(self, task: list[Value]) -> None:
        thread = self.thread
        counter = select(thread.holds(self.is_first), *(task[n] for n in _SIGNALLED))
        raises = mask_of(len(_SIGNALLED) - 1 - thread.id, *thread.as_mask(counter > NO_COUNTER))
        self.counters.signal(raises, _place(self._index(counter)))

    def _leave(self) -> None:
        """The last workgroup to end leaves the counters at zero, for the next launch."""
        thread, workgroups = self.thread, self._index(self.numbers[Argument.WORKGROUPS])
        ticket = self.lds.view(0, DType.I32, 1)
        with thread.when(mask_of(self.counters.arrive(_place(LEAVERS), workgroups, ticket) - 1)):
            count = self._index(self.numbers[Argument.COUNTER_COUNT], is_uniform=True)

            def clear(turn: Index, none: list[Value]) -> list[Value]:
                with thread.when(mask_of(count - 1 - (own := turn * thread.threads + thread.id))):
                    self.counters.store_word(_place(own) // 2, Value.constant(0, DType.UI64))
                return none

            thread.loop(count // thread.threads + 1, [], clear, may_unroll=False)

    def _stamp(self, task: list[Value], moment: Moment) -> None:
        thread = self.thread
        is_timed = thread.as_mask(self.numbers[Argument.IS_TIMED].differs(0))
        with thread.when(is_timed), thread.when(self.is_first):
            place = self._index(task[Field.NUMBER]) * len(Moment) + int(moment)
            self.arrays[Argument.LOG].store_vector(thread.backend.clock(), place)

    def _index(self, value: Value, *, is_uniform: bool = False) -> Index:
        return self.thread.bind("entry", _MOST_ENTRIES, value, is_uniform=is_uniform)


_SIGNALLED = Field.GROUP_COUNTER, Field.PHASE_COUNTER


def _place(counter: Index | int) -> Index:
    return (constant(counter) if isinstance(counter, int) else counter) * FLAGS_TO_A_COUNTER
