"""Writing converted tensors as a module. What no output depends on is left out."""

from collections.abc import Mapping, Sequence

from rocfuse import mlir
from rocfuse.dialects import constants, control, dispatch, host, table
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.conditions import add_conditions
from rocfuse.dialects.extent_attributes import write_extents
from rocfuse.dialects.ops.packed import SUB_BYTE_CAST
from rocfuse.frontends.vocabulary.functions import ControlOp, Origins, live_tensors
from rocfuse.frontends.vocabulary.read_backs import ReadBack
from rocfuse.frontends.vocabulary.tensors import Tensor, TensorOp
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Baked
from rocfuse.runtime.weights import fingerprint
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.arrays import compact, widened
from rocfuse.types.datatypes import Array, TensorType
from rocfuse.types.extents.symbolic import of

_MOST_ELEMENTS_REPEATED = 1024
"""A larger broadcast of a constant is written as a `hip.expand`."""

Named = Sequence[tuple[str, Tensor]]


def emit_module(
    inputs: Named, outputs: Named, origins: Origins, baked: Mapping[str, Array]
) -> ir.Module:
    """`origins` gives the order of the steps, and the name that locates each."""
    module = ir.Module.create()
    if baked:
        values = {name: _dense(array) for name, array in baked.items()}
        module.operation.attributes[constants.BAKED] = ir.DictAttr.get(values)
    function = _emit_function(module, dispatch.ENTRY, [x for _, x in inputs], outputs, origins)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get({}), *_names(inputs)])
    function.attributes["res_attrs"] = ir.ArrayAttr.get(_names(outputs))
    return module


def _emit_function(
    module: ir.Module, name: str, inputs: Sequence[Tensor], outputs: Named, origins: Origins
) -> ir.Operation:
    returned = [x for _, x in outputs]
    argument_types = [ir.Type.parse(table.CONTEXT_TYPE), *_types(inputs)]
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(argument_types, _types(returned))),
    }
    with ir.InsertionPoint(module.body):
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
    block = function.regions[0].blocks.append(*argument_types)
    context, *arguments = block.arguments
    emitter = _Emitter(Builder(context), dict(zip(inputs, arguments)))
    live = set(live_tensors(returned, origins))
    with ir.InsertionPoint(block):
        for x, origin in origins.items():
            if isinstance(x, Tensor) and (x not in live or x.step is None):
                continue
            with ir.Location.name(origin):
                if isinstance(x, ReadBack):
                    host.read_back(emitter.value(x.scalar), x.extent, x.what)
                elif isinstance(x, ControlOp):
                    _emit_control(module, emitter, x, origin)
                else:
                    emitter.values[x] = emitter.result(x)
        results = []
        for place, x in outputs:
            with ir.Location.name(place):
                results.append(emitter.value(x))
        mlir.create("func.return", results)
    return function


def _emit_control(module: ir.Module, emitter: "_Emitter", op: ControlOp, origin: str) -> None:
    calls = []
    for prefix, body in zip(control.PREFIXES[op.name], op.bodies):
        name = f"{prefix}body{len(module.body.operations)}"
        outputs = [(origin, x) for x in body.results]
        function = _emit_function(module, name, body.arguments, outputs, body.origins)
        function.attributes[dispatch.BODY] = write_extents(body.inherited.values())
        add_conditions(function, body.conditions)
        operands = list(map(emitter.value, body.operands))
        calls.append(control.Call(name, operands, list(map(of, body.inherited))))
    created = control.create(op.name, calls, _types(op.results), op.settings)
    emitter.values.update(zip(op.results, created.results))


def argument_like(value: ir.Value) -> Tensor:
    """A tensor to stand for `value` among the arguments of `emit`."""
    tensor = mlir.describe(value.type)
    if tensor is None:
        raise Error(f"has the unsupported type {value.type}")
    if not tensor.is_static:
        raise Error(f"has the dynamic shape {tensor}")
    return Tensor(tensor)


def emit(
    builder: Builder, arguments: Mapping[Tensor, ir.Value], outputs: Sequence[Tensor]
) -> list[ir.Value]:
    """Emit into an existing function, at the insertion point."""
    emitter = _Emitter(builder, dict(arguments))
    for x in bottom_up(outputs, lambda x: x.operands):
        if x.step is not None:
            emitter.values[x] = emitter.result(x)
    return [emitter.value(x) for x in outputs]


class _Emitter:
    def __init__(self, builder: Builder, values: dict[Tensor, ir.Value]) -> None:
        self.builder = builder
        self.values = values
        self.several: dict[TensorOp, list[ir.Value]] = {}
        self.literals: dict[Baked, ir.Value] = {}

    def result(self, x: Tensor) -> ir.Value:
        """A step with several results is written once, when the first of them is wanted."""
        step = x.step
        assert step is not None
        if (count := len(step.result_types)) == 1:
            return self.step(step)
        if step not in self.several:
            inputs = [None if y is None else self.value(y) for y in step.inputs]
            self.several[step] = table.build(
                step.name, self.builder.context, inputs, results=count, **step.attributes
            )
        return self.several[step][x.number]

    def step(self, step: TensorOp) -> ir.Value:
        inputs = [
            None if x is None else self.value(x, dense=step.is_static_input(number))
            for number, x in enumerate(step.inputs)
        ]
        if step.definition.is_reshape:
            return self.builder.reshape(inputs[0], step.result.shape)
        if step.name == "tensor.concat":
            return self.builder.concat(inputs, step["dim"])
        if step.name == "hip.cast":
            return self.builder.cast(inputs[0], step.result.dtype)
        return self.builder.op(step.name, *inputs, result=step.result, **step.attributes)

    def value(self, x: Tensor, dense: bool = False) -> ir.Value:
        """A constant is written just before its first use."""
        if x in self.values:
            return self.values[x]
        if x.known is not None and x.dtype.is_sub_byte:
            value = self.builder.op(SUB_BYTE_CAST, self.literal(widened(x.known)), result=x.type)
        elif x.known is None:
            assert x.weights is not None
            value = constants.create(x.weights, x.name)
        elif dense or x.size <= _MOST_ELEMENTS_REPEATED:
            value = self.literal(x.known)
        else:
            stored = compact(x.known)
            stored = stored.reshape(()) if stored.size == 1 else stored
            value = self.builder.expand(self.literal(stored), x.shape)
        self.values[x] = value
        return value

    def literal(self, array: Array) -> ir.Value:
        """A loop or a function makes its constants at each use, and MLIR merges only small ones."""
        if array.nbytes <= constants.LARGEST_UNIQUED_BYTES:
            return constants.create(array)
        if (key := fingerprint(array)) not in self.literals:
            self.literals[key] = constants.create(array)
        return self.literals[key]


def _types(tensors: Sequence[Tensor]) -> list[ir.Type]:
    return [mlir.tensor_type(x.type) for x in tensors]


def _names(tensors: Named) -> list[ir.Attribute]:
    return [ir.DictAttr.get({"onnx.name": ir.StringAttr.get(name)}) for name, _ in tensors]


def _dense(array: Array) -> ir.Attribute:
    return constants.dense(array, mlir.tensor_type(TensorType.of(array)))
