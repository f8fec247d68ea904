"""Dividing a function's dispatches among stages, with as few waits between them as possible."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rocfuse.dialects import control, host, state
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
        elif position in launched:
            stages[number].dispatches.append(launched[position])
    return stages


def _is_in(op: ir.Operation, by_result: Mapping[ir.Value, CompiledDispatch]) -> bool:
    return len(op.results) > 0 and op.results[0] in by_result


def _symbols_of(compiled: CompiledDispatch) -> list[Symbol]:
    """A kernel may use a symbol that none of its arguments and results has."""
    guards = symbols_in(*(slack for choice in compiled.choices for slack in choice.guard))
    kernels = (choice.steps[0].function for choice in compiled.choices)
    return [*guards, *(symbol for kernel in kernels for symbol in symbols_of(kernel))]
