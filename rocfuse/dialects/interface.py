"""The names that a model's inputs and outputs go by, and which inputs may be broadcast."""

import json
from collections.abc import Collection, Iterable
from typing import cast

from rocfuse import mlir
from rocfuse.dialects import table
from rocfuse.dialects.builder import update_signature
from rocfuse.mlir import ir
from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Broadcasting
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType

_BROADCASTING = "rocfuse.broadcasting"


def graph_inputs(function: ir.Operation) -> dict[str, ir.Value]:
    arguments = list(mlir.body_of(function).arguments)
    numbers = [n for n, value in enumerate(arguments) if str(value.type) != table.CONTEXT_TYPE]
    names = names_in(function, "arg_attrs", numbers, "input", set())
    return dict(zip(names, (arguments[n] for n in numbers)))


def add_input(function: ir.Operation, name: str, tensor: TensorType) -> ir.Value:
    """Append an input, and return it."""
    if name in graph_inputs(function):
        raise Error(f"the model already has an input '{name}'")
    block = mlir.body_of(function)
    named = list(
        function.attributes.get("arg_attrs") or [ir.DictAttr.get({})] * len(block.arguments)
    )
    named.append(ir.DictAttr.get({"onnx.name": ir.StringAttr.get(name)}))
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(named)
    value = block.add_argument(mlir.tensor_type(tensor), function.location)
    update_signature(function)
    return value


def remove_inputs(function: ir.Operation, names: Collection[str]) -> None:
    """Remove inputs that nothing uses. The others keep their names, even if those are numbered."""
    block = mlir.body_of(function)
    named = {value.arg_number: name for name, value in graph_inputs(function).items()}
    kept = []
    for number in reversed(range(len(block.arguments))):
        if number not in named:
            kept.append(ir.DictAttr.get({}))
        elif named[number] in names:
            block.erase_argument(number)
        else:
            kept.append(ir.DictAttr.get({"onnx.name": ir.StringAttr.get(named[number])}))
    results = function.attributes["function_type"].value.results
    signature = ir.FunctionType.get(list(block.arguments.types), results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(kept[::-1])


def graph_outputs(function: ir.Operation) -> dict[str, ir.Value]:
    results = mlir.ops_in(mlir.body_of(function))[-1].operands
    taken = set(graph_inputs(function))
    return dict(
        zip(names_in(function, "res_attrs", [*range(len(results))], "output", taken), results)
    )


def keep_outputs(function: ir.Operation, names: Iterable[str]) -> None:
    """Return only these, in this order. They keep their names, even if those are numbered."""
    outputs = graph_outputs(function)
    kept = {name: outputs[name] for name in names}
    terminator = mlir.ops_in(mlir.body_of(function))[-1]
    with ir.InsertionPoint(terminator), terminator.location:
        mlir.create(terminator.name, list(kept.values()))
    terminator.erase()
    update_signature(function)
    marks = [ir.DictAttr.get({"onnx.name": ir.StringAttr.get(name)}) for name in kept]
    function.attributes["res_attrs"] = ir.ArrayAttr.get(marks)


def names_in(
    function: ir.Operation, attribute: str, numbers: list[int], stem: str, taken: set[str]
) -> list[str]:
    """The `onnx.name`s, or `input0`, `input1` and so on. One used twice gets a suffix."""
    names = []
    for count, number in enumerate(numbers):
        known = function.attributes[attribute][number] if attribute in function.attributes else {}
        given = known["onnx.name"] if "onnx.name" in known else None  # noqa: SIM401
        name = given.value if isinstance(given, ir.StringAttr) and given.value else f"{stem}{count}"
        names.append(fresh(name, taken))
    return names


def fresh(stem: str, taken: set[str]) -> str:
    name, suffix = stem, 0
    while name in taken:
        name = f"{stem}.{(suffix := suffix + 1)}"
    taken.add(name)
    return name


def set_broadcasting(function: ir.Operation, broadcasting: Broadcasting | None) -> None:
    if broadcasting is not None:
        text = json.dumps(broadcasting, default=schema.encode)
        function.attributes[_BROADCASTING] = ir.StringAttr.get(text, function.context)


def remove_broadcasting(function: ir.Operation) -> None:
    if _BROADCASTING in function.attributes:
        del function.attributes[_BROADCASTING]


def broadcasting_of(function: ir.Operation) -> Broadcasting | None:
    if _BROADCASTING not in function.attributes:
        return None
    try:
        data = json.loads(function.attributes[_BROADCASTING].value)
        return cast(Broadcasting, schema.decode(Broadcasting, data, _BROADCASTING))
    except (AttributeError, TypeError, ValueError, RecursionError, Error):
        raise mlir.error_at(function.location, f"'{_BROADCASTING}' is malformed") from None
