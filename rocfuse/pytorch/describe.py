"""Reading the nodes of a traced graph as plain data, alike on every device."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake

from rocfuse.frontends.aten import strides
from rocfuse.frontends.aten.graph import Graph, Input, Node, Output, Value
from rocfuse.pytorch.sizes import Traced, is_size
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

_DTYPES = {
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
    torch.float8_e4m3fn: DType.F8E4M3FN,
    torch.float8_e4m3fnuz: DType.F8E4M3FNUZ,
    torch.float8_e5m2: DType.F8E5M2,
    torch.float8_e5m2fnuz: DType.F8E5M2FNUZ,
    torch.bool: DType.I1,
    torch.uint8: DType.UI8,
    torch.int8: DType.I8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
}
_SAID_BY_THE_RESULT = frozenset(
    {"dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format"}
    | {"non_blocking", "implicit"}
)
_COPIES = frozenset({"clone", "alias", "detach", "lift_fresh_copy", "_to_copy"})
_RESHAPES = frozenset(
    {
        "view",
        "_unsafe_view",
        "_reshape_alias",
        "unsqueeze",
        "squeeze",
        "squeeze.dim",
        "squeeze.dims",
    }
)
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split.Tensor", "unsafe_split_with_sizes"})
_SCATTERS = frozenset({"slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"})
_LARGEST_LITERAL = 4096


def example(node: fx.Node) -> Any:
    """A tensor with the shape, strides, type and device of the node's value, or several."""
    return stored(node) if node.op == "get_attr" else node.meta.get("val")


def stored(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def name_of(node: fx.Node) -> str:
    if not isinstance(node.target, torch._ops.OpOverload):
        return getattr(node.target, "__name__", str(node.target))
    name = str(node.target).removesuffix(".default")
    return name.partition(".")[2] if node.target.namespace in ("aten", "prims", "rocfuse") else name


def is_item(node: fx.Node) -> bool:
    """Whether it picks one of the results of another node."""
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    if node.op != "call_function":  # a saved activation has the name of the op that made it
        return False
    return getattr(node.target, "is_view", False) or name_of(node) in _UNDECLARED_VIEWS


def is_scatter(node: fx.Node) -> bool:
    """Whether it copies the whole storage of its input, and keeps that input's place in it."""
    return node.op == "call_function" and name_of(node) in _SCATTERS


def lineage(node: fx.Node) -> list[fx.Node]:
    """The views and scatters that lead to its first input, and last what made their storage."""
    nodes = [x := node.all_input_nodes[0]]
    while is_view(x) or is_scatter(x) or (is_item(x) and is_view(x.all_input_nodes[0])):
        nodes.append(x := x.all_input_nodes[0])
    return nodes


def is_literal(node: fx.Node) -> bool:
    """Whether it is the data of a `torch.tensor([...])`, which nothing else can change."""
    if node.op != "get_attr" or any(name_of(user) != "lift_fresh_copy" for user in node.users):
        return False
    data = stored(node)
    return not (is_fake(data) or data.is_meta) and data.numel() <= _LARGEST_LITERAL


def type_of(tensor: Any) -> TensorType:
    """Raises Error for anything that a kernel cannot take."""
    if not isinstance(tensor, torch.Tensor | Traced):
        raise Error("works on a number that is known only when it runs")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error("works on a tensor that is not dense")
    if tensor.dtype not in _DTYPES:
        raise Error(f"works on {tensor.dtype}")
    if tensor.is_neg():
        raise Error("works on a lazily negated view")
    if any(isinstance(n, torch.SymInt) for n in (*tensor.shape, *tensor.stride())):
        raise Error("has sizes that depend on the data")
    return TensorType(tuple(tensor.shape), _DTYPES[tensor.dtype])


def results_of(node: fx.Node) -> list[Any]:
    value = example(node)
    return list(value) if isinstance(value, list | tuple) else [value]


def describe(node: fx.Node, value_of: Callable[[fx.Node], Value]) -> Node:
    """`value_of` numbers the tensors: those that the node reads, and then those that it makes."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return example(argument) if is_size(argument) else value_of(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(plain, argument))
        if isinstance(argument, bool | int | float | str | None):
            return argument
        raise Error(f"has an argument of type {type(argument).__name__}")

    given: Sequence[Any]
    if node.op == "get_attr":
        name, given = "constant", [stored(node).flatten().tolist()]
    elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.returns:
        name, given = _canonical(node, node.target._schema)
    else:
        raise Error("is not supported")
    arguments = plain(given)
    if not isinstance(example(node), list | tuple):
        return Node(name, arguments, type_of(example(node)), (value_of(node),))
    used = {user.args[1]: user for user in node.users if is_item(user) and user.users}
    if len(used) != sum(bool(user.users) or not is_item(user) for user in node.users):
        raise Error("has results that are not picked one by one")
    tensors = results_of(node)
    results = tuple(value_of(used[n]) if n in used else None for n in range(len(tensors)))
    first = next((x for x in tensors if x is not None), None)  # a gradient may not be wanted
    return Node(name, arguments, type_of(first), results)


def _canonical(node: fx.Node, schema: Any) -> tuple[str, Sequence[Any]]:
    name = name_of(node)
    if name in _RESHAPES or name in _COPIES:
        is_cast = name == "_to_copy" and example(node).dtype != _source(node).dtype
        return name if is_cast else "reshape", node.args[:1]
    if name == "view.dtype":
        return name, node.args[:1]
    given: Mapping[str, Any] = (
        dict(zip((x.name for x in schema.arguments), node.args)) | node.kwargs
    )
    kept = [x for x in schema.arguments if x.name not in _SAID_BY_THE_RESULT]
    arguments = [given.get(x.name, x.default_value) for x in kept]
    if name in ("as_strided", "as_strided_scatter"):
        if arguments[-1] is not None:
            _require_known_start(node)
        if name == "as_strided" and _restates_strides(node):
            return "reshape", node.args[:1]
        return name, [*arguments[:-3], *_within_its_source(node, *arguments[-2:])]
    return name, arguments[:-1] if name == "attention" else arguments


def _source(node: fx.Node) -> Any:
    return example(node.all_input_nodes[0])


def _restates_strides(node: fx.Node) -> bool:
    """Whether only the strides of axes of extent 1 change, as a channels-last pool's do."""
    before, after = (
        (type_of(x), strides.significant(x.shape, x.stride()), x.storage_offset())
        for x in (_source(node), example(node))
    )
    return before == after


def _require_known_start(node: fx.Node) -> None:
    """Dynamo does not guard on an input's offset, and a traced scatter forgets its own."""
    *steps, base = lineage(node)
    if base.op != "call_function":
        raise Error("has an offset into an input's storage, where that input may start anywhere")
    starts = (_source(x).storage_offset() for x in steps if is_scatter(x))
    if not all(_is_fixed(start) and start == 0 for start in starts):
        raise Error("may read memory that is not part of its input")


def _within_its_source(node: fx.Node, steps: Any, offset: Any) -> Sequence[Any]:
    """Restate strides into a storage as the order of the source's axes, strides and a start."""
    source = _source(node)
    if offset is not None and not (isinstance(offset, int) and _is_fixed(source.storage_offset())):
        raise Error("has an offset that is not fixed")
    start = 0 if offset is None else offset - int(source.storage_offset())
    if start < 0 or not strides.is_dense(type_of(source).shape, source.stride()):
        raise Error("may read memory that is not part of its input")
    return strides.memory_order(source.shape, source.stride()), steps, start


def _is_fixed(offset: Any) -> bool:
    return isinstance(offset, int) or bool(offset.is_number)


def describe_piece(
    members: Iterable[fx.Node],
    inputs: Mapping[fx.Node, tuple[int, ...] | None],
    outputs: Sequence[fx.Node],
) -> Graph:
    """Describe a piece, without its copies. `inputs` maps to strides, or None for a weight."""
    values: dict[fx.Node, Value] = {}
    numbered: list[fx.Node] = []

    def value_of(node: fx.Node) -> Value:
        if node not in values:
            values[node] = Value(len(numbered), type_of(example(node)))
            numbered.append(node)
        return values[node]

    given = tuple(Input(value_of(node), steps) for node, steps in inputs.items())
    nodes = []
    for member in (member for member in members if not is_item(member) and not is_size(member)):
        node = describe(member, value_of)
        if node.operator == "reshape" and node.arguments[0].type == node.type:
            values[numbered.pop()] = node.arguments[0]
        else:
            nodes.append(node)
    orders = (strides.memory_order(x.shape, x.stride()) for x in map(example, outputs))
    return Graph(given, tuple(nodes), tuple(map(Output, map(value_of, outputs), orders)))
