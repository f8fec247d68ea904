"""The kernel whose workgroups each claim a task from a table, and run the phase that it names.

`runtime/persistent/table.py` describes the table, and why no wait can last for ever.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, mask_of
from rocfuse.elements.value import Value, register_type, select
from rocfuse.lowering.backends.backend import element_pointer
from rocfuse.lowering.emit.counters import POINTER_TYPE, Counters
from rocfuse.lowering.emit.kernel import UNKNOWN_SIZE, declare, new_function
from rocfuse.lowering.emit.memory import Lds, Memory, buffer_type
from rocfuse.lowering.emit.scalars import Scalars
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.persistent.phase import Member, PhaseBody
from rocfuse.mlir import ir
from rocfuse.runtime.format.tasks import (
    FLAGS_TO_A_COUNTER,
    MOST_ARGUMENTS,
    MOST_TASKS,
    NO_COUNTER,
    TICKETS,
    Argument,
    Field,
    Moment,
    task_words,
)
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType

_MOST_ENTRIES = 32 * MOST_TASKS
"""A bound on a table's waits and counters, by which 32 bits can count their bytes."""
_ARRAYS = {
    Argument.TASKS: (DType.I32, MOST_TASKS * task_words(MOST_ARGUMENTS)),
    Argument.WAITS: (DType.I64, _MOST_ENTRIES),
    Argument.MEMORY: (DType.I8, 2**64),
    Argument.LOG: (DType.I64, MOST_TASKS * len(Moment)),
}


@dataclass(frozen=True)
class Shell:
    name: str
    target: Architecture
    threads: int
    lds_bytes: int
    """The most that any member needs."""
    arguments: int
    """The most that any member takes."""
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
        words = task_words(shell.arguments)
        lds = Lds(thread, function.parent, max(shell.lds_bytes, (words + 1) * DType.I32.bytes))
        _Worker(thread, list(entry.arguments), lds, words, members).emit()
        mlir.create("gpu.return")
    marks = [[UNKNOWN_SIZE] if n in _ARRAYS else [] for n in range(len(types))]
    for constants in (Argument.TASKS, Argument.WAITS):
        marks[constants].append("llvm.noalias")
    dynamic = lds.size if lds.is_dynamic else 0
    hints = thread.backend.occupancy_hints(shell.threads, shell.waves_per_eu, dynamic, True)
    declare(function, marks, hints)
    return module.operation, dynamic


class _Worker:
    """Making one emits the claim of a task, which is then handed round in LDS."""

    def __init__(
        self,
        thread: Thread,
        arguments: list[ir.Value],
        lds: Lds,
        words: int,
        members: Sequence[Member],
    ) -> None:
        self.thread, self.arguments, self.lds, self.members = thread, arguments, lds, members
        self.arrays = {n: Memory(thread, arguments[n], *array) for n, array in _ARRAYS.items()}
        self.counters = Counters(thread, arguments[Argument.COUNTERS])
        self.is_first, self.mailbox = mask_of(thread.id * -1), lds.view(0, DType.I32, words + 1)
        with thread.when(self.is_first):
            ticket = self.counters.add(_place(ZERO + TICKETS), Value.constant(1, DType.I32))
            self.mailbox.store_vector(ticket, ZERO + words)
        thread.barrier()
        self.ticket = thread.bind("ticket", MOST_TASKS, *self._read(words, 1))
        with thread.below(thread.id, words) as own:
            word = self.arrays[Argument.TASKS].load(self.ticket * words + own)
            self.mailbox.store_vector(word, own)
        thread.barrier()
        self.task = self._read(0, len(Field))

    def emit(self) -> None:
        self._end_spare_waves()
        self._stamp(Moment.CLAIMED)
        self._dispatch(range(len(self.members) + 1))

    def _read(self, start: int, count: int) -> list[Value]:
        words = self.mailbox.load_vector(ZERO + start, count).elements()
        return list(map(self.thread.backend.uniform, words))

    def _end_spare_waves(self) -> None:
        """A barrier does not wait for a wave that has ended, so a phase may have fewer of them."""
        thread = self.thread
        if any(member.threads < thread.threads for member in self.members):
            first = thread.uniform_wave() * thread.architecture.wave_size
            with thread.when(mask_of(first - self._index(Field.THREADS))):
                thread.backend.end_wave()

    def _dispatch(self, kinds: range) -> None:
        if half := len(kinds) // 2:
            is_low = self.thread.as_mask(self.task[Field.KIND] < kinds[half])
            self.thread.either(
                is_low, *(partial(self._dispatch, x) for x in (kinds[:half], kinds[half:]))
            )
        elif kinds[0] < len(self.members):
            self._run(self.members[kinds[0]])
        else:
            self._clear_counters()

    def _run(self, member: Member) -> None:
        source = parse_generic(member.target_ir, ir.Context.current)
        [function] = (x for x in mlir.ops_within(source.operation) if x.name == "gpu.func")
        body, arguments = PhaseBody(function, member, self.thread), []
        for number, wanted in enumerate(body.argument_types):
            word = Value.join(self._read(len(Field) + 2 * number, 2)).regrouped(DType.I64)
            arguments.append(self._argument(word, member.passed.get(number, []), wanted))
        self.thread.barrier()  # after which the LDS is the phase's
        body.bind(arguments, self.task[Field.TILE], self.lds)
        body.emit(partial(self._wait, self._own_wait()))
        self._stamp(Moment.DONE)
        self._signal()

    def _argument(self, word: Value, passed: Sequence[int], wanted: ir.Type) -> ir.Value:
        if isinstance(wanted, ir.IntegerType):
            return convert(word, DType.I32 if wanted.width == DType.I32.bits else DType.I64).ssa
        address = word
        for number in passed:
            own = Value(self.arguments[len(Argument) + number], DType.I64)
            address = select(word.equals(number), own, address)
        if isinstance(wanted, ir.MemRefType):
            start = mlir.create("arith.index_cast", [address.ssa], ir.IndexType.get())
            return mlir.create("memref.view", [self.arguments[Argument.MEMORY], start], wanted)
        flag = address.apply("arith.divui", DType.I32.bytes)
        return element_pointer(self.arguments[Argument.NULL], flag.ssa, DType.I32)

    def _own_wait(self) -> Value:
        """The first threads each poll one counter."""
        thread, zero = self.thread, Value.constant(0, DType.I64)
        polls = mask_of(self._index(Field.WAIT_COUNT) - 1 - thread.id)
        load = partial(self.arrays[Argument.WAITS].load, self._index(Field.FIRST_WAIT) + thread.id)
        return thread.branch(polls, [zero], lambda: [load()], lambda: [zero])[0]

    def _wait(self, own: Value, has_work: bool) -> None:
        thread, count = self.thread, self._index(Field.WAIT_COUNT if has_work else Field.IDLE_WAITS)
        counter = _place(thread.bind("counter", _MOST_ENTRIES, convert(own, DType.I32)))
        self.counters.wait(mask_of(count - 1 - thread.id), counter, convert(own >> 32, DType.I32))
        if has_work:
            self._stamp(Moment.WOKEN)

    def _signal(self) -> None:
        thread, own = self.thread, (self.task[Field.GROUP_COUNTER], self.task[Field.PHASE_COUNTER])
        counter = select(thread.holds(self.is_first), *own)
        raises = mask_of(len(own) - 1 - thread.id, *thread.as_mask(counter.differs(NO_COUNTER)))
        self.counters.signal(raises, _place(thread.bind("counter", _MOST_ENTRIES, counter)))

    def _clear_counters(self) -> None:
        thread, given = self.thread, Value(self.arguments[Argument.COUNTER_COUNT], DType.I32)
        count = thread.bind("counters", _MOST_ENTRIES, given, is_uniform=True)

        def clear(turn: Index, none: list[Value]) -> list[Value]:
            with thread.when(mask_of(count - 1 - (own := turn * thread.threads + thread.id))):
                self.counters.store_word(_place(own) // 2, Value.constant(0, DType.UI64))
            return none

        self._wait(self._own_wait(), has_work=True)
        thread.loop(count // thread.threads + 1, [], clear, may_unroll=False)

    def _stamp(self, moment: Moment) -> None:
        thread, is_timed = self.thread, Value(self.arguments[Argument.IS_TIMED], DType.I32)
        with thread.when(thread.as_mask(is_timed.differs(0))), thread.when(self.is_first):
            place = self.ticket * len(Moment) + int(moment)
            self.arrays[Argument.LOG].store_vector(thread.backend.clock(), place)

    def _index(self, field: Field) -> Index:
        return self.thread.bind(field.name, _MOST_ENTRIES, self.task[field], is_uniform=True)


def _place(counter: Index) -> Index:
    return counter * FLAGS_TO_A_COUNTER
