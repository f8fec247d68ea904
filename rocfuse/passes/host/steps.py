"""A function's dispatches as launches of compiled kernels."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.lowering.codegen.jobs import Compiled
from rocfuse.lowering.lower import Facts
from rocfuse.mlir import ir
from rocfuse.passes.choose_recurrence import per_step_twin
from rocfuse.runtime.format.template import LaunchForm, formula
from rocfuse.types.extents.symbolic import possibly

Generate = Callable[[Sequence[ir.Operation]], list[Compiled]]
"""The code of kernel functions."""


@dataclass(frozen=True)
class KernelStep:
    """A kernel and its launches in a row. A dispatch may follow it up with a second kernel."""

    function: ir.Operation
    compiled: Compiled

    @property
    def facts(self) -> Facts:
        assert self.compiled.facts is not None
        return self.compiled.facts

    @property
    def is_follow_up(self) -> bool:
        return self.facts.name != dispatch.symbol(self.function)


@dataclass(frozen=True)
class Choice:
    """One of a dispatch's variants, with the expressions that must be >= 0 for it to apply."""

    guard: tuple[int, ...]
    steps: tuple[KernelStep, ...]
    fallback: "Choice | None" = None
    """For a cooperative recurrence, the same work with a launch for each step."""


@dataclass(frozen=True)
class CompiledDispatch:
    op: ir.Operation
    choices: list[Choice]


def compiled_dispatches(
    graphs: Sequence[ir.Operation], generate: Generate, given: Container[str]
) -> list[CompiledDispatch]:
    """The kernels in `given` have the config that the user asked for, and get no fallback."""
    ops = filter(_launches, (op for x in graphs for op in mlir.ops_in(mlir.body_of(x))))
    calls = [(op, dispatch.variants(op)) for op in ops]
    used = {name for _, variants in calls for name, _ in variants}
    functions = {dispatch.symbol(k): k for k in dispatch.kernels_in(graphs[0].parent)}
    for op, variants in calls:
        for name in (name for name, _ in variants if name not in functions):
            raise mlir.error_at(op.location, f"the module has no kernel '{name}'")
    own = _steps_of({name: k for name, k in functions.items() if name in used}, generate)
    waiting = (name for name, steps in own.items() if any(x.facts.cooperative for x in steps))
    twins = {name: per_step_twin(functions[name]) for name in waiting if name not in given}
    per_step = _steps_of(twins, generate) if twins else {}

    def choice(name: str | None, guard: Sequence[int]) -> Choice:
        if name is None:
            return _choice(guard, ())
        first = _choice(guard, own[name])
        return (
            replace(first, fallback=_choice(first.guard, per_step[name]))
            if name in twins
            else first
        )

    return [CompiledDispatch(op, [choice(*x) for x in dispatch.choices(op)]) for op, _ in calls]


def _steps_of(
    functions: Mapping[str, ir.Operation], generate: Generate
) -> dict[str, tuple[KernelStep, ...]]:
    return {
        name: tuple(KernelStep(function, part) for part in (code, code.follow_up) if part)
        for (name, function), code in zip(functions.items(), generate(list(functions.values())))
    }


def _choice(guard: Sequence[int], steps: tuple[KernelStep, ...]) -> Choice:
    return Choice((*guard, *(slack for step in steps for slack in step.facts.guard)), steps)


def _launches(op: ir.Operation) -> bool:
    sizes = (mlir.type_of(result).size for result in op.results)
    return dispatch.is_dispatch(op) and any(possibly(size != 0) for size in sizes)


def launch_form(
    facts: Facts,
    inputs: Iterable[str],
    outputs: Iterable[str],
    partials: Iterable[str],
    faults: str | None = None,
) -> LaunchForm:
    """The launch of a kernel on these buffers. One with a follow-up leaves the outputs to that."""
    return LaunchForm(
        facts.name,
        formula(facts.grid),
        facts.block,
        tuple(inputs),
        () if facts.has_follow_up else tuple(outputs),
        tuple(partials),
        formula(facts.workspace.flags),
        formula(facts.workspace.launches),
        tuple(map(formula, facts.scalars)),
        formula(facts.bytes_read),
        formula(facts.bytes_written),
        facts.dynamic_lds_bytes,
        facts.cooperative,
        faults,
    )
