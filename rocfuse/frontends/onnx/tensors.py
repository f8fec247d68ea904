"""The values that rules compute with: typed at once, folded where possible, emitted at the end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rocfuse.datatypes import Array, DType, Shape, TensorType
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.table import TABLE
from rocfuse.errors import Error
from rocfuse.frontends.onnx import folding

_MOST_BYTES = 2**60
_MOST_AXES = 32


@dataclass(eq=False, repr=False)
class Tensor:
    """A compile-time value, the result of a step, a parameter or a graph input."""

    type: TensorType
    known: Array | None = None
    step: Step | None = None
    name: str | None = None
    """Of a parameter or a graph input."""
    weights: Array | None = None
    """A parameter's contents. Other values may be bound later, so rules leave them unread."""

    def __post_init__(self) -> None:
        require_representable(self.type)
        if self.known is None and self.type.size == 0:
            self.known, self.step = np.empty(self.shape, self.dtype.numpy), None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def operands(self) -> list[Tensor]:
        return [] if self.step is None else [x for x in self.step.inputs if x is not None]

    def like(self, other: Operand) -> Tensor:
        """A number as a scalar of this tensor's element type."""
        return other if isinstance(other, Tensor) else constant(other, self.dtype)

    def __add__(self, other: Operand) -> Tensor:
        return apply("hip.add", self, self.like(other))

    def __sub__(self, other: Operand) -> Tensor:
        return apply("hip.sub", self, self.like(other))

    def __rsub__(self, other: float) -> Tensor:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Tensor:
        return apply("hip.mul", self, self.like(other))

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("hip.div", self, self.like(other))

    def __neg__(self) -> Tensor:
        return apply("hip.neg", self)

    def __abs__(self) -> Tensor:
        return apply("hip.abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("hip.less", self, self.like(other))

    def __gt__(self, other: Operand) -> Tensor:
        return self.like(other) < self

    def __le__(self, other: Operand) -> Tensor:
        return apply("rocfuse.less_equal", self, self.like(other))

    def __ge__(self, other: Operand) -> Tensor:
        return self.like(other) <= self

    def __and__(self, other: Tensor) -> Tensor:
        return apply("hip.and", self, other)

    def __or__(self, other: Tensor) -> Tensor:
        return apply("hip.or", self, other)

    def __invert__(self) -> Tensor:
        return apply("hip.not", self)

    def equals(self, other: Operand) -> Tensor:
        return apply("hip.equal", self, self.like(other))

    def minimum(self, other: Operand) -> Tensor:
        return apply("hip.min", self, self.like(other))

    def maximum(self, other: Operand) -> Tensor:
        return apply("hip.max", self, self.like(other))


Operand = Tensor | float


class Step(Op):
    """An op of the table whose inputs are Tensors, so that its row can check it with no IR."""

    def constant(self, number: int) -> Array:
        known: Array = self.inputs[number].known  # type: ignore[union-attr]
        return known


def require_representable(tensor: TensorType) -> None:
    require(tensor.rank <= _MOST_AXES, f"needs a tensor of more than {_MOST_AXES} axes")
    require(min(tensor.shape, default=0) >= 0, f"needs the impossible shape {list(tensor.shape)}")
    nonempty = TensorType(tuple(filter(None, tensor.shape)), tensor.dtype)
    require(nonempty.bytes <= _MOST_BYTES, f"needs {tensor}, which is too large")


def constant(values: ArrayLike, dtype: DType | None = None) -> Tensor:
    array = np.asarray(values)
    if dtype is not None:
        array = folding.convert(array, dtype)
    return Tensor(TensorType.of(array), array)


def integers(numbers: ArrayLike) -> Tensor:
    return constant(np.asarray(numbers, np.int64))


def apply(
    name: str, *inputs: Tensor | None, result: TensorType | None = None, **attributes: Any
) -> Tensor:
    """The first result of an op of the table. `result` is as for `table.build`."""
    row = TABLE[name]
    step = Step(
        row,
        list(inputs),
        [TensorType((), DType.I1) if x is None else x.type for x in inputs],
        {key: attribute.default for key, attribute in row.attributes.items()} | attributes,
        [] if result is None else [result],
    )
    dtype = step.types[row.inputs[0] == "condition"].dtype
    if dtype not in row.dtypes:
        raise Error(f"does not take {dtype}")
    step.result_types = row.infer(step)[:1]
    require_representable(step.result)
    arrays = [x.known for x in inputs if x is not None]
    known = [array for array in arrays if array is not None]
    if len(known) == len(arrays) and (folded := folding.fold(step, known)) is not None:
        return Tensor(step.result, folded)
    return Tensor(step.result, step=step)
