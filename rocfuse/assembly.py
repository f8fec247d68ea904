"""From a module of dispatches to a Program: names, buffers, launches and weights."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocfuse import mlir
from rocfuse.datatypes import DType, TensorType
from rocfuse.dialects import dispatch, table
from rocfuse.explain.explanation import explanation
from rocfuse.lowering.jobs import Compiled
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.lowering.lower import Facts
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.fusion.decisions import Decisions
from rocfuse.passes.fusion.profile import work_of
from rocfuse.passes.pack_weights import is_constant
from rocfuse.passes.weights import WeightTable, baked_weights
from rocfuse.passes.workspace import Lifetime, plan_workspace
from rocfuse.runtime.manifest import Buffer, Kernel, Launch, Manifest, Role
from rocfuse.runtime.program import Program
from rocfuse.targets.cost import Work


def graph_inputs(function: ir.Operation) -> dict[str, ir.Value]:
    arguments = list(mlir.body_of(function).arguments)
    numbers = [n for n, value in enumerate(arguments) if str(value.type) != table.CONTEXT_TYPE]
    names = _names(function, "arg_attrs", numbers, "input", set())
    return dict(zip(names, (arguments[n] for n in numbers)))


def _names(
    function: ir.Operation, attribute: str, numbers: list[int], stem: str, taken: set[str]
) -> list[str]:
    """The `onnx.name`s, or `input0`, `input1` and so on. One used twice gets a suffix."""
    names = []
    for count, number in enumerate(numbers):
        known = function.attributes[attribute][number] if attribute in function.attributes else {}
        given = known["onnx.name"] if "onnx.name" in known else None  # noqa: SIM401
        name = given.value if isinstance(given, ir.StringAttr) and given.value else f"{stem}{count}"
        names.append(_fresh(name, taken))
    return names


def _fresh(stem: str, taken: set[str]) -> str:
    name, suffix = stem, 0
    while name in taken:
        name = f"{stem}.{(suffix := suffix + 1)}"
    taken.add(name)
    return name


def _storage(value: ir.Value) -> ir.Value:
    """The value that owns the bytes, behind any reshapes."""
    while (op := mlir.defining_op(value)) is not None and op.name in table.TABLE:
        if not table.TABLE[op.name].is_reshape:
            break
        value = op.operands[0]
    return value


@dataclass(frozen=True)
class _Step:
    """One launch. A dispatch whose partial sums are added by a second kernel makes two."""

    op: ir.Operation
    function: ir.Operation
    compiled: Compiled

    @property
    def facts(self) -> Facts:
        assert self.compiled.facts is not None
        return self.compiled.facts


class _Buffers:
    """Gives every value that a launch touches a named buffer, and keeps track of lifetimes."""

    def __init__(self, function: ir.Operation, steps: list[_Step], folder: Path | None) -> None:
        inputs = graph_inputs(function)
        results = list(mlir.ops_in(mlir.body_of(function))[-1].operands)
        self._taken = set(inputs)
        names = _names(function, "res_attrs", [*range(len(results))], "output", self._taken)
        outputs = dict(zip(names, results))
        read = (_storage(value) for step in steps for value in dispatch.inputs_of(step.op))
        self.weights = WeightTable(filter(is_constant, read), folder, self._taken)
        weights = {name: value for value, name in self.weights.names.items()}
        roles: dict[Role, dict[str, ir.Value]] = {
            "input": inputs,
            "output": outputs,
            "weight": weights,
        }
        self._buffers = {
            name: Buffer(name, role, mlir.type_of(value))
            for role, values in roles.items()
            for name, value in values.items()
        }
        self._names: dict[Hashable, str] = {
            **{_storage(value): name for name, value in (*outputs.items(), *inputs.items())},
            **self.weights.names,
        }
        self._taken |= {*self._buffers, *self.weights.parameters, *self.weights.literals}
        self._taken |= {step.result for step in self.weights.steps}
        self._lifetimes: dict[str, Lifetime] = {}
        # Launches run one after another and leave their flags zero, so they all share one set.
        self._flags = _fresh("%flags", self._taken)
        if count := max((step.facts.scratch.flags for step in steps), default=0):
            self._buffers[self._flags] = Buffer(
                self._flags, "flags", TensorType((count,), DType.I32)
            )

    def launch(self, step: _Step, number: int) -> Launch:
        def use(value: ir.Value) -> str:
            return self._use(value, mlir.type_of(value), number)

        facts = step.facts
        inputs = [use(_storage(value)) for value in dispatch.inputs_of(step.op)]
        outputs = () if facts.has_follow_up else tuple(map(use, step.op.results))
        scratch = [self._flags] if facts.scratch.flags else []
        if facts.scratch.partials is not None:
            scratch.insert(
                0, self._use(("partials", step.op.results[0]), facts.scratch.partials, number)
            )
        return Launch(
            facts.name,
            (facts.grid, 1, 1),
            (facts.block, 1, 1),
            (*inputs, *outputs, *scratch),
            outputs,
            facts.bytes_read,
            facts.bytes_written,
            facts.dynamic_lds_bytes,
            scratch=tuple(scratch),
        )

    def _use(self, key: Hashable, tensor: TensorType, launch: int) -> str:
        if key not in self._names:
            name = self._names[key] = _fresh(f"%{len(self._lifetimes)}", self._taken)
            self._buffers[name] = Buffer(name, "workspace", tensor)
            self._lifetimes[name] = Lifetime(tensor.bytes, launch, launch)
        elif (name := self._names[key]) in self._lifetimes:
            self._lifetimes[name] = replace(self._lifetimes[name], last=launch)
        return name

    def planned(self) -> tuple[dict[str, Buffer], int]:
        """All buffers, and the size of the workspace."""
        offsets, size = plan_workspace(self._lifetimes)
        placed = {name: replace(self._buffers[name], offset=at) for name, at in offsets.items()}
        return self._buffers | placed, size


def assemble(
    function: ir.Operation,
    arch: str,
    fast: bool,
    folder: Path | None,
    notes: Mapping[str, Any],
    decisions: Decisions,
) -> Program:
    """`function` holds dispatches, constants, packed ops and reshapes, and nothing else."""
    steps = _compiled_steps(function, fast)
    buffers = _Buffers(function, steps, folder)
    launches = tuple(buffers.launch(step, number) for number, step in enumerate(steps))
    distinct = {step.facts.name: step for step in steps}
    manifest = Manifest(
        arch,
        *buffers.planned(),
        {name: _kernel(step) for name, step in distinct.items()},
        launches,
        buffers.weights.parameter_types,
        tuple(buffers.weights.steps),
        notes,
        baked_weights(function.parent),
    )
    [graph] = decisions.graphs
    unfused = [edge.record() for edge in decisions.unfused]
    origins = [decisions.origins[step.op.results[0]] for step in steps]
    work = {name: _arithmetic(step) for name, step in distinct.items()}
    manifest = replace(manifest, explanation=explanation(manifest, graph, unfused, origins, work))
    return Program(manifest, buffers.weights.parameters, buffers.weights.literals)


def _compiled_steps(function: ir.Operation, fast: bool) -> list[_Step]:
    calls = [op for op in mlir.ops_in(mlir.body_of(function)) if _launches(op)]
    used = {dispatch.callee(op) for op in calls}
    functions = [k for k in dispatch.kernels_in(function.parent) if dispatch.symbol(k) in used]
    compiled = kernels.compile_all(functions, fast=fast)
    by_name = {dispatch.symbol(kernel): (kernel, code) for kernel, code in zip(functions, compiled)}
    steps = []
    for op in calls:
        kernel, code = by_name[dispatch.callee(op)]
        steps += [_Step(op, kernel, part) for part in (code, code.follow_up) if part is not None]
    return steps


def _launches(op: ir.Operation) -> bool:
    return dispatch.is_dispatch(op) and any(mlir.type_of(result).size for result in op.results)


def _arithmetic(step: _Step) -> Work:
    is_follow_up = step.facts.name != dispatch.symbol(step.function)
    members = () if is_follow_up else KernelGraph.of(step.function).members
    return sum((work_of(member.op) for member in members), Work())


def _kernel(step: _Step) -> Kernel:
    compiled, facts, graph = step.compiled, step.facts, KernelGraph.of(step.function)
    assert compiled.resources is not None
    lds_bytes = compiled.resources.lds_bytes + facts.dynamic_lds_bytes
    return Kernel(
        facts.name,
        graph.kind,
        tuple(member.op.name for member in graph.members),
        step.function.attributes[dispatch.PERF_CONFIG].value,
        facts.index_bits,
        replace(compiled.resources, lds_bytes=lds_bytes),
        compiled.binary,
        kernels.source_of(step.function),
        compiled.target_ir,
        compiled.cubin,
    )
