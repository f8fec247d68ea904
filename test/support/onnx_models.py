"""Making small ONNX models, and running them on the reference, the simulator and onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects.interface import graph_inputs
from rocfuse.dialects.symbols import substitute_in
from rocfuse.driver.options import ranges_of
from rocfuse.frontends.onnx.importer import import_model
from rocfuse.runtime.shapes.solving import Solver
from rocfuse.types.seeds import SEED


def node(op_type, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` leaves one out."""
    names = ([name.strip("_") for name in listed.split()] for listed in (inputs, outputs))
    return helper.make_node(op_type, *names, **attributes)


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(value)))


def graph_of(nodes, inputs=None, outputs="y", initializers=None):
    """An input is given as an example array, or as a shape of f32, which may hold symbols."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray | np.generic)
        else helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x)
        for name, x in (inputs or {}).items()
    ]
    stored = [numpy_helper.from_array(np.asarray(x), n) for n, x in (initializers or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    return helper.make_graph(nodes, "graph", declared, results, stored)


def model_of(nodes, inputs=None, outputs="y", initializers=None, opset=21, functions=()):
    domains = {"": opset, "com.microsoft": 1, "local": 1}
    return helper.make_model(
        graph_of(nodes, inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid(*entry) for entry in domains.items()],
        functions=functions,
        ir_version=10,
    )


def imported(model, shapes=None):
    module = import_model(model, mlir.new_context(), shapes)
    assert module.operation.verify()
    return module


def function_of(module):
    return module.body.operations[0].operation


def compute_ops(module):
    """All but constants, destinations and the return."""
    ops = mlir.ops_in(mlir.body_of(function_of(module)))[:-1]
    return [op for op in ops if not op.name.endswith((".constant", ".empty"))]


def op_names(module):
    return [op.name for op in compute_ops(module)]


def on_reference(model, inputs=None, shapes=None):
    module = imported(model, shapes)
    return evaluate(function_of(module), _seeded(module, inputs or {}))


def _seeded(module, inputs):
    draws = SEED in graph_inputs(function_of(module))
    return [*inputs.values(), *[np.array(0, np.int64)] * draws]


def on_reference_with_symbols(model, inputs, ranges=None):
    """Imported with its extents open, and then pinned to those of `inputs`."""
    module = import_model(model, mlir.new_context(), None, ranges_of(ranges))
    function, arrays = function_of(module), _seeded(module, inputs)
    types = {name: mlir.type_of(x) for name, x in graph_inputs(function).items()}
    shapes = {name: np.shape(x) for name, x in inputs.items()}
    symbols = [symbol for tensor in types.values() for symbol in tensor.symbols]
    substitute_in(function, Solver(symbols, types).solve(shapes))
    return evaluate(function, arrays)


def on_simulator(model, inputs=None, shapes=None):
    program = rocfuse.compile(model, arch="gfx942", shapes=shapes)
    return program.run(list((inputs or {}).values()), device="sim")


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def on_onnxruntime(model, inputs=None):
    feeds = {name: np.asarray(x) for name, x in (inputs or {}).items()}
    return onnxruntime_session(model).run(None, feeds)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_matches_onnxruntime(nodes, inputs, outputs="y", run=on_reference, **options):
    model = model_of(nodes, inputs, outputs, **options)
    for actual, expected in zip(run(model, inputs), on_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
