"""hip-ep's ops that stand for an ONNX op, which that op's own rule then converts.

Where ONNX takes a size from an input, as TopK does, hip-ep's destination gives it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocfuse import mlir
from rocfuse.dialects.attributes import read_attributes
from rocfuse.dialects.definition import Attribute, Unsupported
from rocfuse.dialects.graph import fixed_contents
from rocfuse.dialects.interface import add_input
from rocfuse.dialects.ops import opaque
from rocfuse.dialects.ops.rules import axis_in, require, require_equal
from rocfuse.dialects.syntax import unknown
from rocfuse.dialects.unknown_attributes import unknown_names
from rocfuse.frontends.model import Model
from rocfuse.frontends.symbols import Symbols
from rocfuse.frontends.vocabulary.emission import argument_like
from rocfuse.frontends.vocabulary.functions import Scope
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    concat,
    first,
    iota,
    narrow,
    pad,
    reshape,
    stack,
    transpose,
    where,
)
from rocfuse.frontends.vocabulary.scattering import SCATTER_REDUCTIONS
from rocfuse.frontends.vocabulary.selection import coordinates, picked, select
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import surely
from rocfuse.types.seeds import SEED, SEED_TYPE

_RANDOM, _STREAM = "hip.random_normal_like", "rocfuse.stream"
_LARGEST_KNOWN_INPUT = 1024
_OPSET = 22


@dataclass(frozen=True)
class _Node:
    inputs: Sequence[Tensor]
    attributes: Mapping[str, Any]
    result: TensorType
    """The type of the first destination."""

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def choice(self, name: str, *meanings: str) -> str:
        """hip-ep numbers what ONNX spells out."""
        number: int = self[name]
        require(0 <= number < len(meanings), f"has {name} = {number}, not 0 to {len(meanings) - 1}")
        return meanings[number]

    def extent(self, axis: int, given: Tensor | None = None) -> int:
        """An extent of the destination. An input that says it too must agree, if it is known."""
        extent = self.result.shape[axis_in(axis, self.result.rank)]
        if given is not None and given.known is not None:
            stated = [int(n) for n in given.known.flat if math.isfinite(n)]
            require_equal([extent], stated, f"is given {stated} for an extent of {extent}")
        return extent


@dataclass(frozen=True)
class _Row:
    convert: Callable[[_Node], Sequence[Tensor]]
    counts: tuple[int, ...]
    """How many inputs it may have."""
    optional: Mapping[str, Attribute] | None = None
    """The attributes that it may lack, beside those of its syntax."""
    clauses: tuple[str, ...] = ()
    """Later revisions write these inputs as clauses."""


def expand(
    operation: ir.Operation, declared: Sequence[TensorType]
) -> tuple[Mapping[Tensor, ir.Value], Sequence[Tensor]]:
    row = ROWS[operation.name]
    present = {name: x for name, x in (row.optional or {}).items() if name in operation.attributes}
    known = {**_SYNTAX[operation.name].attributes, **present}
    for name in unknown_names(operation, known):
        raise Unsupported(f"has the unknown attribute '{name}'")
    for keyword in unknown.clauses_of(operation):
        require(keyword in row.clauses, f"has the unknown clause '{keyword}'")
    values = list(operation.operands)[1 : -len(declared)]
    require(len(values) in row.counts, f"has {len(values)} input(s)")
    inputs = list(map(_input, values))
    results = row.convert(_Node(inputs, read_attributes(known, operation.attributes), declared[0]))
    require(len(results) == len(declared), f"has {len(declared)} result(s), not {len(results)}")
    return {x: value for x, value in zip(inputs, values) if x.known is None}, results


def pass_seed(function: ir.Operation) -> None:
    """Give the random ops that have no seed of their own the run's, and a stream each."""
    ops = (op for op in mlir.own_ops(function) if op.name == _RANDOM and len(op.results) == 1)
    unseeded = [op for op in ops if "seed" not in op.attributes and len(op.operands) == 3]
    seed = add_input(function, SEED, SEED_TYPE) if unseeded else None
    for number, op in enumerate(unseeded):
        context, x, destination = op.operands
        attributes = {**dict(op.attributes.items()), _STREAM: mlir.i64(number)}
        with ir.InsertionPoint(op), op.location:
            drawn = mlir.create(
                _RANDOM, [context, x, seed, destination], op.result.type, **attributes
            )
        op.result.replace_all_uses_with(drawn)
        op.erase()


def _input(value: ir.Value) -> Tensor:
    x = argument_like(value)
    array = fixed_contents(value) if surely(x.size <= _LARGEST_KNOWN_INPUT) else None
    return x if array is None else Tensor(x.type, array)


def _onnx(
    op_type: str, *inputs: Tensor | None, draws: Sequence[Tensor] = (), **attributes: Any
) -> list[Tensor]:
    """`draws` are a random op's key and stream."""
    # onnx is slow to import, and most modules have none of these ops.
    from rocfuse.frontends.onnx.draws import Draws
    from rocfuse.frontends.onnx.initializers import Initializers
    from rocfuse.frontends.onnx.loading import TensorReader
    from rocfuse.frontends.onnx.node import Node, as_tensor
    from rocfuse.frontends.onnx.rules.table import RULES

    surroundings = Initializers(TensorReader(Model(b"", op_type))), Scope(Symbols({})), op_type
    node = Node(op_type, _OPSET, list(inputs), [], attributes, None, *surroundings)
    if draws:
        node.draws = Draws(seed=draws[0], first_stream=draws[1])
    results = RULES[op_type].convert(node)
    assert isinstance(results, Tensor | list)
    return [results] if isinstance(results, Tensor) else list(map(as_tensor, results))


def _resize(node: _Node) -> list[Tensor]:
    [x] = node.inputs
    require(x.rank == node.result.rank, f"cannot resize {x.type} to {node.result}")
    transforms = "half_pixel", "asymmetric", "align_corners"
    roundings = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    attributes: dict[str, Any] = {
        "mode": node.choice("mode", "nearest", "linear"),
        "coordinate_transformation_mode": node.choice("coord_transform", *transforms),
        "nearest_mode": node.choice("nearest_mode", *roundings),
    }
    return _onnx("Resize", x, None, None, integers(node.result.shape), **attributes)


def _grid_sample(node: _Node) -> list[Tensor]:
    mode = node.choice("mode", "nearest", "linear")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    aligned = node["align_corners"]
    return _onnx("GridSample", *node.inputs, mode=mode, padding_mode=padding, align_corners=aligned)


def _scatter(op_type: str) -> _Row:
    def convert(node: _Node) -> list[Tensor]:
        kind = node["reduction"]
        is_known = kind in ("none", *SCATTER_REDUCTIONS) and kind != "mean"
        require(is_known, f'has reduction = "{kind}", not "none", "add", "mul", "min" or "max"')
        return _onnx(op_type, *node.inputs, **node.attributes)

    return _Row(convert, (3,))


def _cumsum(node: _Node) -> list[Tensor]:
    require(not node.inputs[1].dtype.is_float, "needs an integer for its axis")
    return _onnx("CumSum", *node.inputs, **node.attributes)


def _top_k(node: _Node) -> list[Tensor]:
    x, k = node.inputs
    return _onnx("TopK", x, integers([node.extent(node["axis"], k)]), **node.attributes)


def _one_hot(node: _Node) -> list[Tensor]:
    indices, depth, values = node.inputs
    depth = integers(node.extent(node["axis"], depth))
    return _onnx("OneHot", indices, depth, values, **node.attributes)


def _range(node: _Node) -> list[Tensor]:
    require(all(x.size == 1 for x in node.inputs), "needs one value for each input")
    if all(x.known is not None for x in node.inputs):
        return _onnx("Range", *node.inputs)
    dtype = node.inputs[0].dtype
    wide = DType.F64 if dtype.is_float else DType.I64
    start, _, delta = (reshape(cast(x, wide), ()) for x in node.inputs)
    return [cast(iota(node.extent(0), wide) * delta + start, dtype)]


def _non_zero(node: _Node) -> list[Tensor]:
    """The destination has room for every element. Zeros follow the `count` that are found."""
    [x] = node.inputs
    places, totals, _ = select(cast(x, DType.I1), lambda _: node.extent(-1))
    found = stack(coordinates(where(places < x.size, places, 0), x.shape), 0)
    return [found, reshape(cast(narrow(totals, 0, totals.size - 1, 1), DType.I32), ())]


def _compress(node: _Node) -> list[Tensor]:
    x, mask = node.inputs
    x = reshape(x, [x.size]) if node["flatten"] else x
    axis = 0 if node["flatten"] else axis_of(x, node["axis"])
    mask = first(reshape(cast(mask, DType.I1), [mask.size]), 0, x.shape[axis])
    return [picked(x, select(mask, lambda _: node.extent(axis)).places, axis)]


def _random_normal(node: _Node) -> list[Tensor]:
    x, *key = node.inputs
    require(key or "seed" in node.attributes, "has no 'seed', and only a Program's run has one")
    draws = [*key, integers(node.attributes.get(_STREAM, 0))] if key else []
    like = Tensor(TensorType(x.shape, node.result.dtype))
    return _onnx("RandomNormalLike", like, draws=draws, **node.attributes)


def _causal_conv(node: _Node) -> list[Tensor]:
    """hip-ep's text does not say whether a third input is the bias, but its rank does."""
    x, w, *others = node.inputs
    require(node["ndim"] == 1, "is supported only with ndim = 1, as in hip-ep")
    require(x.rank == w.rank == 3, f"cannot convolve {x.type} with {w.type}")
    activation = node["activation"]
    require(activation in ("none", "silu", "swish"), f'has the unknown activation "{activation}"')
    bias = others.pop(0) if others and others[0].rank == 1 else None
    require(len(others) <= 1, "needs a bias of rank 1")
    order = (0, 2, 1) if node["channels_last"] else (0, 1, 2)
    x, kept = transpose(x, order), w.shape[2] - 1
    for past in others:
        wanted = TensorType((*x.shape[:2], kept), x.dtype)
        require_equal(wanted.shape, past.shape, f"needs a past state of {wanted}, not {past.type}")
    history = concat([*others, x], 2) if others else pad(x, 2, kept, 0)
    window = {"kernel_shape": w.shape[2:], "strides": (1,), "dilations": (1,), "pads": (0, 0)}
    y = apply("hip.conv", history, w, bias, result=None, group=w.shape[0], **window)
    y = y if activation == "none" else apply("hip.silu", y)
    return [transpose(y, order), narrow(history, 2, x.shape[2], kept)]


def _trilu(node: _Node) -> list[Tensor]:
    k, upper = node.attributes.get("k", 0), node.attributes.get("upper", 1)
    return _onnx("Trilu", *node.inputs, integers(k), upper=upper)


_INTEGER, _FLOAT = Attribute("i64"), Attribute("f32")

ROWS = {
    # These two attributes only describe hip-ep's own launch.
    "hip.resize": _Row(_resize, (1,), dict.fromkeys(("prefix_count", "spatial_rank"), _INTEGER)),
    "hip.grid_sample": _Row(_grid_sample, (2,)),
    "hip.scatter_elements": _scatter("ScatterElements"),
    "hip.scatter_nd": _scatter("ScatterND"),
    "hip.cumsum": _Row(_cumsum, (2,)),
    "hip.top_k": _Row(_top_k, (2,)),
    "hip.one_hot": _Row(_one_hot, (3,)),
    "hip.range": _Row(_range, (3,)),
    "hip.nonzero": _Row(_non_zero, (1,)),
    "hip.compress": _Row(_compress, (2,)),
    "hip.size": _Row(lambda node: _onnx("Size", *node.inputs), (1,)),
    "hip.trilu": _Row(_trilu, (1,), dict.fromkeys(("k", "upper"), _INTEGER)),
    _RANDOM: _Row(_random_normal, (1, 2), {"seed": _FLOAT, _STREAM: _INTEGER}),
    "hip.causal_conv_with_state": _Row(_causal_conv, (2, 3, 4), clauses=("bias", "past_state")),
}
_SYNTAX = {row.name: row for row in opaque.ROWS}
