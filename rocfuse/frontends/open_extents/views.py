"""The ops of the `tensor` dialect, written again without operands for their extents."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.ops.rules import require, require_declared, require_equal, require_fixed
from rocfuse.frontends.conditions import require_of_runs
from rocfuse.frontends.open_extents.facts import Facts
from rocfuse.frontends.vocabulary.operations import cast, concat, narrow, reshape, sliced
from rocfuse.frontends.vocabulary.tensors import Tensor, integers
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DYNAMIC, TensorType
from rocfuse.types.extents.symbolic import Condition, Symbolic, possibly


def _filled(static: Iterable[int], operands: Iterator[ir.Value], facts: Facts) -> list[int]:
    return [facts.number(next(operands)) if n == DYNAMIC else n for n in static]


def _empty(op: ir.Operation, facts: Facts) -> None:
    declared = mlir.type_of(op.result)
    shape = tuple(_filled(declared.shape, iter(op.operands), facts))
    value = constants.empty(mlir.tensor_type(TensorType(shape, declared.dtype)))
    op.result.replace_all_uses_with(value)


def _from_elements(op: ir.Operation, facts: Facts) -> None:
    numbers = integers(
        np.reshape(np.array([*map(facts.number, op.operands)], object), op.result.type.shape)
    )
    if (declared := mlir.describe(op.result.type)) is not None:
        _replace(op, cast(numbers, declared.dtype), facts)
    elif numbers.elements is not None:  # a tensor of `index`, for `tensor.reshape`
        facts.elements[op.result] = numbers.elements


def _replace(op: ir.Operation, new: Tensor, facts: Facts) -> ir.Value:
    require_declared(mlir.type_of(op.result), new.type)
    return facts.replace(op.result, new)


def _view(
    rule: Callable[[ir.Operation, Tensor, Facts], Tensor],
) -> Callable[[ir.Operation, Facts], object]:
    return lambda op, facts: _replace(op, rule(op, facts.tensor(op.operands[0]), facts), facts)


def _expand_shape(op: ir.Operation, x: Tensor, facts: Facts) -> Tensor:
    operands = iter(list(op.operands)[1:])
    return reshape(x, _filled(op.attributes["static_output_shape"], operands, facts))


def _collapse_shape(op: ir.Operation, x: Tensor, _: Facts) -> Tensor:
    groups = op.attributes["reassociation"]
    return reshape(x, [math.prod(x.shape[axis.value] for axis in group) for group in groups])


def _reshape(op: ir.Operation, x: Tensor, facts: Facts) -> Tensor:
    shape: Sequence[int] = mlir.type_of(op.result).shape
    if DYNAMIC in shape:
        shape = extents_in(op.operands[1], facts)
    return reshape(x, shape)


def extents_in(shape: ir.Value, facts: Facts) -> list[int]:
    source = constants.constant_op(shape)
    if source is not None and isinstance(shape.type.element_type, ir.IndexType):
        return list(source.attributes["value"])
    return [n if isinstance(n, Symbolic) else int(n) for n in facts.contents(shape).flat]


def _concat(op: ir.Operation, _: Tensor, facts: Facts) -> Tensor:
    return concat(list(map(facts.tensor, op.operands)), op.attributes["dim"].value)


def _box(op: ir.Operation, tensors: int, facts: Facts) -> list[list[int]]:
    """Return the offsets, sizes and strides."""
    operands = iter(list(op.operands)[tensors:])
    names = ("static_offsets", "static_sizes", "static_strides")
    return [_filled(op.attributes[name], operands, facts) for name in names]


def _require_inside(offset: int, size: int, stride: int, extent: int) -> None:
    require_fixed([stride], "a stride")
    require(stride >= 1, "has a stride below 1 among extents that are open")
    for condition in (offset >= 0, size >= 0, offset + (size - 1) * stride < extent):
        require_of_runs(condition, "runs out of bounds")


def _extract_slice(op: ir.Operation, x: Tensor, facts: Facts) -> Tensor:
    offsets, sizes, strides = _box(op, 1, facts)
    for axis, (offset, size, stride) in enumerate(zip(offsets, sizes, strides)):
        _require_inside(offset, size, stride, x.shape[axis])
        x = sliced(x, [offset], [offset + size * stride], [axis], [stride])
    # The result may leave out axes whose size is written as 1.
    wanted, shape = list(op.result.type.shape), []
    for written, size in zip(op.attributes["static_sizes"], sizes):
        if wanted and (written != 1 or wanted[0] == 1):
            shape.append(size)
            del wanted[0]
    return reshape(x, shape)


def insert_slice(op: ir.Operation, facts: Facts, is_open: bool) -> None:
    """Parts that fill an empty tensor one after the other are how a concatenation is written."""
    (offsets, sizes, strides), destination = _box(op, 2, facts), op.operands[1]
    if set(strides) - {1}:
        require(not is_open, "has a stride other than 1 among extents that are open")
        return
    part, into = reshape(facts.tensor(op.operands[0]), sizes), facts.tensor(destination)
    for offset, size, extent in zip(offsets, sizes, into.shape):
        if offset == 0 and isinstance(size <= extent, Condition):
            require_equal([extent], [size], "inserts a part that may not fit")
        _require_inside(offset, size, 1, extent)
    axes = [axis for axis in range(into.rank) if possibly(sizes[axis] != into.shape[axis])]
    source = mlir.defining_op(destination)
    earlier = [] if source and source.name in constants.EMPTY_OPS else facts.stacks.get(destination)
    stack, whole = None, None
    if earlier is not None and len(axes) == 1:
        [axis] = axes
        are_alike = not any(x.shape[axis] == into.shape[axis] for x in earlier)
        if are_alike and offsets[axis] == sum(x.shape[axis] for x in earlier):
            stack = [*earlier, part]
            whole = concat(stack, axis) if offsets[axis] + sizes[axis] == into.shape[axis] else None
    value = op.result
    if is_open or (whole is not None and whole.elements is not None):
        value = _replace(op, whole or _inserted(part, into, offsets, axes), facts)
    if stack and whole is None:
        facts.stacks[value] = stack


def _inserted(part: Tensor, into: Tensor, offsets: list[int], axes: list[int]) -> Tensor:
    if not axes:
        return part
    axis, *others = axes
    start, end = offsets[axis], offsets[axis] + part.shape[axis]
    middle = _inserted(part, narrow(into, axis, start, end - start), offsets, others)
    after = narrow(into, axis, end, into.shape[axis] - end)
    return concat([narrow(into, axis, 0, start), middle, after], axis)


RULES: Mapping[str, Callable[[ir.Operation, Facts], object]] = MappingProxyType(
    {
        "tensor.empty": _empty,
        "tensor.from_elements": _from_elements,
        "tensor.cast": _view(lambda op, x, facts: x),
        "tensor.expand_shape": _view(_expand_shape),
        "tensor.collapse_shape": _view(_collapse_shape),
        "tensor.reshape": _view(_reshape),
        "tensor.concat": _view(_concat),
        "tensor.extract_slice": _view(_extract_slice),
        "hip.size": lambda op, facts: _replace(
            op, reshape(integers(facts.tensor(op.operands[1]).size), op.result.type.shape), facts
        ),
    }
)
