"""The types of a graph's inputs, from the model and the shapes and values that the user pins."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap

import onnx

from rocfuse.frontends.onnx.initializers import name_of, stored_in
from rocfuse.frontends.onnx.loading import dtype_of, require_text
from rocfuse.frontends.onnx.problems import Problems
from rocfuse.frontends.pinned import PinnedValue, PinnedValues, unknown_shape, with_shapes_of
from rocfuse.frontends.symbols import TYPICAL_EXTENT, Symbols, unnamed
from rocfuse.frontends.vocabulary.tensors import Tensor, constant, require_representable
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, Shape, TensorType
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.symbolic import surely, symbols_in
from rocfuse.types.extents.text import parse
from rocfuse.types.extents.values import substitute

Extents = list[int | str]
"""The declared extents: numbers and the names of symbols."""

_ANONYMOUS = "?"
_MISNAMED = re.compile(r"past\w* \+ 1")
"""Older versions of Optimum give a mask this length, however many new tokens there are."""


def input_tensors(
    graph: onnx.GraphProto,
    shapes: Mapping[str, Sequence[int]],
    values: PinnedValues,
    symbols: Symbols,
    problems: Problems,
) -> dict[str, Tensor | None]:
    """None marks an input whose problem has been reported. One with a value is a constant."""
    # Old models list their initializers as inputs too.
    initialized = set(map(name_of, stored_in(graph)))
    inputs = {x.name: x for x in graph.input if x.name not in initialized}
    for what, names in (("shape", shapes), ("value", values)):
        for name in (name for name in names if name not in inputs):
            known = ", ".join(f"'{other}'" for other in inputs) or "none"
            raise Error(f"a {what} is given for '{name}', but the model's inputs are {known}")
    settings: dict[str, set[int]] = {}
    pinned = {name: () for name in values if _declared(inputs[name]) is None} | {
        name: _pin(name, _declared(inputs[name]), shape, settings)
        for name, shape in with_shapes_of(values, shapes).items()
    }
    for symbol, extents in settings.items():
        symbols.pin(symbol, *extents)
    named = [pair for info in inputs.values() for pair in enumerate(_declared(info) or ())]
    axes = {name: axis for axis, name in reversed(named) if isinstance(name, str)}
    tensors: dict[str, Tensor | None] = dict.fromkeys(inputs)
    for name, info in inputs.items():
        problems.value = name
        try:
            dtype = element_type(info)
            shape = pinned[name] if name in pinned else _resolve(info, symbols, axes)
            tensor = TensorType(shape, dtype)
            require_representable(tensor)
        except Error as error:
            problems.add(f"input '{name}'", error)
        else:
            tensors[name] = _input(name, tensor, values.get(name))
    return tensors


def _input(name: str, tensor: TensorType, value: PinnedValue | None) -> Tensor:
    if value is None:
        return Tensor(tensor, name=name)
    if tensor.symbols:
        raise unknown_shape(name)
    return constant(value.array(name, tensor.shape, tensor.dtype))


def element_type(info: onnx.ValueInfoProto) -> DType:
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        spelled = (kind or "no_type").removesuffix("_type").replace("_", " ")
        raise Error(f"has {spelled} type, but only tensors are supported")
    return dtype_of(info.type.tensor_type.elem_type)


def _declared(info: onnx.ValueInfoProto) -> Extents | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    require_text(*(d.dim_param for d in info.type.tensor_type.shape.dim))
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or _ANONYMOUS
        for d in info.type.tensor_type.shape.dim
    ]


def _pin(
    name: str, declared: Extents | None, given: Sequence[int], symbols: dict[str, set[int]]
) -> Shape:
    """Check a given shape, and note the values that it gives each symbol."""
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        raise Error(f"the shape given for '{name}' is not a sequence of integers") from None
    if min(shape, default=0) < 0:
        raise Error(f"the shape given for '{name}' has a negative extent")
    if declared is None:
        return shape
    fits = all(isinstance(d, str) or d == n for d, n in zip(declared, shape))
    if len(declared) != len(shape) or not fits:
        raise Error(f"input '{name}' has the shape {declared}, so it cannot be {list(shape)}")
    for symbol, extent in zip(_named(name, declared), shape):
        if isinstance(symbol, str):
            symbols.setdefault(symbol, set()).add(extent)
    return shape


def _named(name: str, declared: Extents) -> Extents:
    return [unnamed(name, axis) if d == _ANONYMOUS else d for axis, d in enumerate(declared)]


def _resolve(info: onnx.ValueInfoProto, symbols: Symbols, axes: Mapping[str, int]) -> Shape:
    """`axes` has the first axis at which each name of the model's inputs is found."""
    declared = _declared(info)
    if declared is None:
        raise Error(f"has no declared shape; pin it with --shape {info.name}=... or shapes=")

    def extent(axis: int, name: int | str) -> int:
        if not isinstance(name, str):
            return name
        if (expression := _expression(name, axes)) is None:
            return symbols.extent(name, axis)
        parts = {x.name: symbols.extent(x.name, axes[x.name]) for x in symbols_in(expression)}
        return symbols.define(name, substitute(expression, parts))

    return tuple(starmap(extent, enumerate(_named(info.name, declared))))


def _expression(name: str, names: Iterable[str]) -> int | None:
    """What a name such as `past + new` says, if its parts name other extents of the inputs."""
    if not re.search(r"[+*]", name) or _MISNAMED.fullmatch(name):
        return None
    parts = {x: Symbol(x, 0, TYPICAL_EXTENT, LARGEST) for x in names if x != name}
    try:
        expression = parse(name, parts)
    except Error:
        return None
    used = symbols_in(expression)
    return expression if used and {*used} <= {*parts.values()} and surely(expression >= 0) else None
