"""Dividing a function's dispatches among stages, with as few waits between them as possible."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from rocfuse.dialects import control, dispatch, host, state
from rocfuse.dialects.graph import RESHAPES
from rocfuse.dialects.symbols import symbol_sources, symbols_of
from rocfuse.mlir import ir
from rocfuse.passes.host.steps import CompiledDispatch
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import symbols_in


@dataclass
class StagePlan:
    dispatches: list[CompiledDispatch] = field(default_factory=list)
    waits: list[ir.Operation] = field(default_factory=list)
    """The ops that end it, in order."""


def stages_of(ops: Sequence[ir.Operation], compiled: Sequence[CompiledDispatch]) -> list[StagePlan]:
    """Each op goes in the first stage that it can, so independent read-backs share one wait."""
    by_result = {x.op.results[0]: x for x in compiled}
    launched = {n: by_result[op.results[0]] for n, op in enumerate(ops) if _is_in(op, by_result)}
    sources = symbol_sources(ops, lambda n: _symbols_of(launched[n]) if n in launched else ())
    stages = [StagePlan()]
    numbers: list[int] = []
    ready: dict[ir.Value, int] = {}
    for position, op in enumerate(ops):
        is_wait = op.name in host.DEFINES_SYMBOLS
        # A stage's read-backs come before its branches and loops.
        defined = (
            numbers[n] + (not is_wait or control.is_control(ops[n])) for n in sources[position]
        )
        number = max([0, *defined, *(ready.get(x, 0) for x in op.operands)])
        if state.COMMITS in op.attributes:
            number = len(stages) - 1
        numbers.append(number)
        ready.update(dict.fromkeys(op.results, number + is_wait))
        stages += (StagePlan() for _ in range(len(stages), number + 1 + is_wait))
        if is_wait:
            stages[number].waits.append(op)
    if len(stages) > 1:
        _put_off(ops, numbers, launched)
    for position, each in launched.items():
        stages[numbers[position]].dispatches.append(each)
    return stages


def _put_off(ops: Sequence[ir.Operation], numbers: list[int], launched: Container[int]) -> None:
    """Move a dispatch to the stage that first needs it, if fewer buffers then cross a wait.

    In every run, the host finds a place for each such buffer.
    """
    made_in = {x: numbers[n] for n, op in enumerate(ops) if n in launched for x in op.results}
    needed_in: dict[ir.Value, int] = {}
    for position, op in reversed(list(enumerate(ops))):
        if position in launched:
            own, reads = numbers[position], {*map(host.storage_of, dispatch.inputs_of(op))}
            if sum(made_in.get(x) == own for x in reads) < len(op.results):
                numbers[position] = min(needed_in.get(x, own) for x in op.results)
        elif op.name in RESHAPES:
            continue
        for x in map(host.storage_of, op.operands):
            # What is returned stays where it is.
            number = numbers[position] if op != ops[-1] else made_in.get(x, 0)
            needed_in[x] = min(number, needed_in.get(x, number))


def _is_in(op: ir.Operation, by_result: Mapping[ir.Value, CompiledDispatch]) -> bool:
    return len(op.results) > 0 and op.results[0] in by_result


def _symbols_of(compiled: CompiledDispatch) -> list[Symbol]:
    """A kernel may use a symbol that none of its arguments and results has."""
    guards = symbols_in(*(slack for choice in compiled.choices for slack in choice.guard))
    kernels = (choice.steps[0].function for choice in compiled.choices if choice.steps)
    return [*guards, *(symbol for kernel in kernels for symbol in symbols_of(kernel))]
