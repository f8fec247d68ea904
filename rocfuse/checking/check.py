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
from rocfuse.dialects import dispatch
from rocfuse.dialects.symbols import substitute_in
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.mlir import ir
from rocfuse.runtime.arguments import RunArguments, Tensors
from rocfuse.runtime.format.manifest import Launch, Manifest
from rocfuse.runtime.program import Program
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

    `seed` is for those inputs, and for the model's random ops.

    A launch is judged on the inputs that it really saw, so one wrong kernel does not make those
    after it fail. One that only fills scratch is judged through the launch that reads it.
    """
    if inputs is None:
        inputs = random_inputs(without_seed(program.planner.typical.inputs), seed)
    inputs = program.planner.broadcast(inputs) or inputs
    call = RunArguments(program.planner.inputs, program.outputs, inputs, None, seed)
    if call.gpu is not None:
        raise Error("checking takes tensors in host memory")
    manifest = program.manifest
    weights = {name: program.weight(name) for name in manifest.types("weight")}
    reference, results = LaunchReference(manifest), list[LaunchResult]()
    simulator = SimulatedProgram(manifest, program.planner)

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
        expected = reference.expect(launch.kernel, arrays[:first_output], simulator.values)
        results.append(_judge(launch, arrays[first_output:], expected))

    try:
        simulator.run(call.host_inputs | weights, observe)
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
        self, kernel: str, inputs: Sequence[Array], values: Mapping[str, int] | None = None
    ) -> list[Expectation]:
        """`values` are for its symbols."""
        if (key := (kernel, *(values or {}).items())) not in self._modules:
            self._modules[key] = parse_generic(self._kernels[kernel].source, self._context)
            if values:
                substitute_in(self._modules[key].operation, values)
        functions = dispatch.functions_in(self._modules[key].operation)
        if len(functions) != 1 or len(data_arguments(functions[0])) != len(inputs):
            raise Error(f"the source of kernel '{kernel}' does not match its launch")
        return expect(functions[0], inputs, numerics=self._numerics)


def _judge(
    launch: Launch, outputs: Sequence[Array], expected: Sequence[Expectation]
) -> LaunchResult:
    if [x.size for x in outputs] != [x.value.size for x in expected]:
        raise Error(f"the source of kernel '{launch.kernel}' does not match its launch")
    elements = sum(output.size for output in outputs)
    free = sum(int(x.unconstrained().sum()) for x in expected if not x.is_exact)
    names = [arg for arg in launch.args if arg in launch.outputs]
    for name, output, wanted in zip(names, outputs, expected):
        if mismatch := compare(output.reshape(wanted.value.shape), wanted):
            failure = f"kernel '{launch.kernel}': in output '{name}', {mismatch}"
            return LaunchResult(launch.kernel, failure, mismatch, elements, free)
    return LaunchResult(launch.kernel, None, None, elements, free)
