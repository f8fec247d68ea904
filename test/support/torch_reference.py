"""A stand-in for a piece's Program that evaluates its `hip` ops in NumPy, with no kernels."""

from types import SimpleNamespace

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import data_arguments, evaluate
from rocfuse.dialects.conditions import conditions_of
from rocfuse.dialects.symbols import substitute_in
from rocfuse.frontends.aten.graph import output_name
from rocfuse.frontends.aten.importer import import_graph
from rocfuse.runtime.arguments import host_array
from rocfuse.runtime.shapes.solving import Solver
from rocfuse.types.extents.symbolic import symbols_in


class Evaluated:
    manifest = SimpleNamespace(state=None)

    def __init__(self, graph, *_):
        self._module = import_graph(graph)
        [self._function] = mlir.ops_in(self._module.body)
        results = mlir.ops_in(mlir.body_of(self._function))[-1].operands
        self.inputs = dict(enumerate(map(mlir.type_of, data_arguments(self._function))))
        self.outputs = {output_name(n): mlir.type_of(x) for n, x in enumerate(results)}
        solver = SimpleNamespace(conditions=conditions_of(self._function))
        self.planner = SimpleNamespace(solver=solver)

    def run(self, inputs, device, outputs):
        symbols = symbols_in(*(n for type in self.inputs.values() for n in type.shape))
        values = Solver(symbols, self.inputs).solve(dict(enumerate(x.shape for x in inputs)))
        with self._module.context, mlir.ir.Location.unknown():
            pinned = mlir.ir.Module.create()
            with mlir.ir.InsertionPoint(pinned.body):
                function = self._function.clone().operation
            substitute_in(function, values)
        arrays = [host_array(x, self.inputs[n].at(values), "input") for n, x in enumerate(inputs)]
        for n, result in enumerate(evaluate(function, arrays)):
            host_array(outputs[n], self.outputs[output_name(n)].at(values), "output", True)[...] = (
                result
            )
