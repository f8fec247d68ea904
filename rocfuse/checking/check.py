"""Checking every launch of a Program against the reference, on the simulator."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse import mlir
from rocfuse.checking.compare import Expectation, Mismatch, compare
from rocfuse.checking.inputs import random_inputs
from rocfuse.checking.reference.evaluator import data_arguments, expect
from rocfuse.checking.simulator.counters import Counters
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.program import SimulatedProgram
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.ops.caches import STORE, UPDATE, cache_type
from rocfuse.dialects.symbols import substitute_in
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.mlir import ir
from rocfuse.runtime.arguments import RunArguments, Tensors
from rocfuse.runtime.format.manifest import Launch, Manifest
from rocfuse.runtime.program import Program
from rocfuse.runtime.state import State, turn_of
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array
from rocfuse.types.seeds import without_seed


@dataclass(frozen=True)
class LaunchResult:
    kernel: str
    failure: str | None = None
    """What went wrong, in a sentence that names the kernel."""
    mismatch: Mismatch | None = None
    """The wrong element, unless the failure is a fault that stopped the simulator."""
    elements: int = 0
    unconstrained: int = 0
    """The number of output `elements` for which any value would have passed."""

    @property
    def passed(self) -> bool:
        return self.failure is None


def check(program: Program, inputs: Tensors | None = None, seed: int = 0) -> list[LaunchResult]:
    """A result for each launch in order, up to any that faults. Inputs default to random ones.

    `seed` is for those inputs, and for the model's random ops. With them the state is random too.
    Given inputs go with a copy of the Program's state.

    A launch is judged on the inputs that it really saw, so one wrong kernel does not make those
    after it fail. One that only fills scratch is judged through the launch that reads it.
    """
    planner, state = program.planner, None
    if planner.state.forms:
        state = State(planner) if inputs is None else program.state.copy(planner)
    if inputs is None:
        inputs = random_inputs(without_seed(planner.typical.inputs), seed)
        if state is not None:
            state.write(random_inputs({n: x.typical for n, x in state.types.items()}, seed + 1))
    inputs = program.planner.broadcast(inputs) or inputs
    call = RunArguments(program.planner.inputs, program.outputs, inputs, None, seed)
    if call.gpu is not None:
        raise Error("checking takes tensors in host memory")
    manifest = program.manifest
    weights = {name: program.weight(name) for name in manifest.types("weight")}
    reference, results = LaunchReference(manifest), list[LaunchResult]()
    simulator = SimulatedProgram(manifest, program.planner)
    before: dict[str, Array] = {}
    """The state as the next launch finds it."""

    def observe(launch: Launch, args: Sequence[Array | int], _: Counters) -> None:
        if not launch.outputs:
            results.append(LaunchResult(launch.kernel))
            return
        arrays = [
            arg
            for name, arg in zip(launch.args, args)
            if isinstance(arg, np.ndarray) and name not in launch.scratch
        ]
        first_output = len(arrays) - len(launch.outputs)
        written = dict(zip(launch.outputs, arrays[first_output:]))
        given = arrays[:first_output]
        given += (before[name] for name in written if name in before)
        expected = reference.expect(launch.kernel, given, simulator.values, bool(before))
        results.append(_judge(launch, arrays[first_output:], expected))
        before.update({name: x.copy() for name, x in written.items() if name in before})

    try:
        with turn_of(state, planner, None, call.shapes({})) as (values, places):
            before.update({name: array.copy() for name, array in places.items()})
            simulator.run({**call.host_inputs, **weights, **places}, observe, values=values)
    except SimulationFault as fault:
        if simulator.launch is None:
            raise
        results.append(LaunchResult(simulator.launch.kernel, fault.message))
    return results


def first_failure(results: Sequence[LaunchResult]) -> LaunchResult | None:
    return next((result for result in results if not result.passed), None)


class LaunchReference:
    """What each kernel of a Program should give, from the source that the Program carries."""

    def __init__(self, manifest: Manifest) -> None:
        self._kernels = manifest.kernels
        self._numerics = str(manifest.explanation.get("options", {}).get("numerics", "exact"))
        self._context = mlir.new_context()
        self._modules: dict[Hashable, ir.Module] = {}

    def expect(
        self,
        kernel: str,
        inputs: Sequence[Array],
        values: Mapping[str, int] | None = None,
        has_state: bool = False,
    ) -> list[Expectation]:
        """`values` are for its symbols. With state, the caches that it writes follow its inputs."""
        if (key := (kernel, *(values or {}).items())) not in self._modules:
            self._modules[key] = parse_generic(self._kernels[kernel].source, self._context)
            if values:
                substitute_in(self._modules[key].operation, values)
            for function in (
                dispatch.functions_in(self._modules[key].operation) if has_state else ()
            ):
                _return_whole_caches(function)
        functions = dispatch.functions_in(self._modules[key].operation)
        if len(functions) != 1 or len(data_arguments(functions[0])) != len(inputs):
            raise Error(f"the source of kernel '{kernel}' does not match its launch")
        return expect(functions[0], inputs, numerics=self._numerics)


def _return_whole_caches(kernel: ir.Operation) -> None:
    """Each store becomes an update of one more argument, so the rows that it spares count too."""
    block = mlir.body_of(kernel)
    terminator = mlir.ops_in(block)[-1]
    for number, result in enumerate(terminator.operands):
        if (source := mlir.defining_op(result)) is not None and source.name == STORE:
            op, where = table.view(source), ("axis", "circular")
            with ir.InsertionPoint(terminator), source.location:
                cache = block.add_argument(mlir.tensor_type(cache_type(op)), source.location)
                build, attributes = Builder(source.operands[0]), {key: op[key] for key in where}
                terminator.operands[number] = build.op(UPDATE, cache, *op.inputs, **attributes)


def _judge(
    launch: Launch, outputs: Sequence[Array], expected: Sequence[Expectation]
) -> LaunchResult:
    if [x.size for x in outputs] != [x.value.size for x in expected]:
        raise Error(f"the source of kernel '{launch.kernel}' does not match its launch")
    elements = sum(output.size for output in outputs)
    free = sum(int(x.unconstrained().sum()) for x in expected if not x.is_exact)
    names = sorted(launch.outputs, key=launch.args[::-1].index, reverse=True)
    for name, output, wanted in zip(names, outputs, expected):
        if mismatch := compare(output.reshape(wanted.value.shape), wanted):
            failure = f"kernel '{launch.kernel}': in output '{name}', {mismatch}"
            return LaunchResult(launch.kernel, failure, mismatch, elements, free)
    return LaunchResult(launch.kernel, None, None, elements, free)
