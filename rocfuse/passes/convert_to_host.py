"""`--convert-to-host`: dispatches on tensors become launches on buffers."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rocfuse import mlir
from rocfuse.dialects import constants, control, dispatch, host, state
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.graph import RESHAPES, is_weight
from rocfuse.mlir import ir
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.host.stages import StagePlan, stages_of
from rocfuse.passes.host.steps import (
    Choice,
    CompiledDispatch,
    Generate,
    compiled_dispatches,
    launch_form,
)
from rocfuse.passes.infra import kernels, leftovers
from rocfuse.passes.infra.base import Pass
from rocfuse.runtime.format.template import formula
from rocfuse.storage.cache import Cache
from rocfuse.support.errors import Error

_FOLDED_AWAY = (*RESHAPES, *constants.EMPTY_OPS, constants.EXTENTS, state.STORED)


@dataclass(frozen=True)
class ConvertToHost(Pass):
    """Turn a fused function into the host's program of buffers, launches and read-backs."""

    name: ClassVar[str] = "convert-to-host"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""
    numerics: str = "exact"
    functions: tuple[str, ...] = ()
    cache: bool = True
    """Whether to read and write the kernel cache. A launch's numbers come with its code."""

    def rewrite(self, module: ir.Operation) -> leftovers.Leftovers:
        functions, left = [], list[Error]()
        for function in dispatch.chosen_functions(module, self.functions):
            if host.is_host_program(function):
                continue
            if obstacles := _obstacles(function):
                left += obstacles
            else:
                functions.append(function)
        if not functions:
            return left
        with Cache() as entries:
            cache = entries if self.cache else None
            assignment = AssignPerfConfig(self.arch, self.numerics).run_and_explain(module, cache)
            kernels.merge_identical(module)
            fast = kernels.is_fast(self.numerics)
            generate = partial(kernels.compile_all, fast=fast, cache=cache)
            for function, stages in zip(functions, plan(functions, generate, assignment.given)):
                convert(function, stages)
        return [*left, *assignment.left]


def _obstacles(function: ir.Operation) -> leftovers.Leftovers:
    """A function is converted whole or not at all, since any other op expects tensors."""
    if len(function.regions[0].blocks) != 1:
        return [leftovers.at(function, "has several blocks")]
    why = "is in no kernel; run --fuse first"
    return [leftovers.refusal(op, why) for op in leftovers.computing_ops(function)]


def plan(
    functions: Sequence[ir.Operation], generate: Generate, given: Container[str]
) -> list[list[StagePlan]]:
    """Compile the kernels, and order the dispatches. The kernels in `given` get no fallback."""
    compiled = compiled_dispatches(functions, generate, given) if functions else []
    return [stages_of(mlir.ops_in(mlir.body_of(x)), compiled) for x in functions]


def convert(function: ir.Operation, stages: Sequence[StagePlan]) -> None:
    """The function's results must need only dispatches, constants, packed ops and reshapes."""
    *ops, terminator = mlir.ops_in(mlir.body_of(function))
    writer = _Writer(terminator)
    with ir.InsertionPoint(terminator):
        for stage in stages:
            writer.stage(stage)
        results = list(map(writer.result, terminator.operands))
    for number, result in enumerate(results):
        terminator.operands[number] = result
    for op in reversed(ops):
        is_replaced = dispatch.is_dispatch(op) or op.name in _FOLDED_AWAY
        if is_replaced and all(next(x.uses, None) is None for x in op.results):
            op.erase()


class _Writer:
    """Inserts before the terminator. Launches use a buffer itself in place of a reshape of it."""

    def __init__(self, terminator: ir.Operation) -> None:
        self._terminator = terminator
        self._buffers: dict[ir.Value, ir.Value] = {}
        self._next_stage = terminator

    def stage(self, stage: StagePlan) -> None:
        with self._terminator.location, _region(host.STAGE) as self._next_stage:
            for compiled in stage.dispatches:
                with compiled.op.location:
                    self._select(compiled)
        for op in stage.waits:
            for number, operand in enumerate(op.operands):
                op.operands[number] = (self.result if control.is_control(op) else self._memory)(
                    operand
                )
            op.move_before(self._terminator)

    def result(self, value: ir.Value) -> ir.Value:
        """The value's memory in the value's own shape, for a caller or a body to see."""
        if (memory := self._memory(value)).type == value.type:
            return memory
        with value.location:
            return Builder(None).reshape(memory, mlir.type_of(value).shape)

    def _select(self, compiled: CompiledDispatch) -> None:
        op = compiled.op
        passed = [list(map(self._memory, taken)) for taken in dispatch.inputs_by_choice(op)]
        results = [self._memory(state.destination_of(x) or x) for x in op.results]
        checks = {x: op.attributes[x] for x in [dispatch.CHECKS] if x in op.attributes}
        with _region(host.SELECT, results, **checks):
            for choice, inputs in zip(compiled.choices, passed):
                self._variant(choice, inputs, results)
                if choice.fallback is not None:
                    self._variant(choice.fallback, inputs, results, host.FALLBACK)

    def _variant(
        self, choice: Choice, inputs: list[ir.Value], results: list[ir.Value], *marks: str
    ) -> None:
        attributes = {mark: ir.UnitAttr.get() for mark in marks}
        if choice.guard:
            attributes["guard"] = host.write_formulas(dict.fromkeys(map(formula, choice.guard)))
        partials = choice.steps[0].facts.workspace.partials if choice.steps else None
        scratch = [self._declare(mlir.tensor_type(partials))] if partials else []
        with _region(host.VARIANT, **attributes):
            for facts in (step.facts for step in choice.steps):
                written = [] if facts.has_follow_up else results
                form = launch_form(facts, (), (), ())
                checks = facts.workspace.has_faults, facts.workspace.sets_failed
                host.launch(form, inputs, written, scratch, *checks)

    def _memory(self, value: ir.Value) -> ir.Value:
        value = host.storage_of(value)
        if (
            isinstance(value, ir.BlockArgument)
            or is_weight(value)
            or control.is_control(value.owner)
        ):
            return value
        if value not in self._buffers:
            self._buffers[value] = self._declare(value.type)
        return self._buffers[value]

    def _declare(self, tensor: ir.Type) -> ir.Value:
        with ir.InsertionPoint(self._next_stage), self._next_stage.location:
            return mlir.create(host.BUFFER, (), tensor)


@contextmanager
def _region(
    name: str, operands: Sequence[ir.Value] = (), **attributes: Any
) -> Iterator[ir.Operation]:
    op = ir.Operation.create(name, [], operands, attributes, regions=1)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield op
