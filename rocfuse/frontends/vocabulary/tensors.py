"""The values that rules compute with: typed at once, folded where possible, emitted at the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rocfuse.dialects.constants import EXTENTS
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.rules import require
from rocfuse.dialects.table import TABLE
from rocfuse.frontends.vocabulary import folding, shape_folding
from rocfuse.support.errors import Error
from rocfuse.types import limits
from rocfuse.types.arrays import convert
from rocfuse.types.datatypes import INTEGERS, Array, DType, Shape, TensorType
from rocfuse.types.extents.symbolic import Symbolic, symbols_in


@dataclass(eq=False, repr=False)
class Tensor:
    """A compile-time value, the result of a step, a parameter or a graph input."""

    type: TensorType
    known: Array | None = None
    step: TensorOp | None = None
    name: str | None = None
    """The name of a parameter or a graph input."""
    weights: Array | None = None
    """A parameter's contents. Other values may be bound later, so rules leave them unread."""
    number: int = 0
    """The index of this tensor among its op's results."""
    expressions: Array | None = None
    """The elements of a small tensor that follows from the symbols, as `shape_folding` has them."""
    is_dequantized: bool = False
    passed: Tensor | None = None
    """For an argument of a branch or a loop body, what its caller passes."""

    def __post_init__(self) -> None:
        require_representable(self.type)
        if self.known is None and self.type.size == 0 and not self.type.symbols:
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
    def elements(self) -> Array | None:
        return self.expressions if self.known is None else self.known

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


class TensorOp(Op):
    """An op of the table whose inputs are Tensors, so that its row can check it with no IR."""

    def constant(self, number: int) -> Array:
        known: Array = self.inputs[number].known  # type: ignore[union-attr]
        return known

    def integers(self, number: int) -> list[int]:
        expressions = self.inputs[number].expressions  # type: ignore[union-attr]
        return super().integers(number) if expressions is None else list(expressions.flat)


def require_representable(tensor: TensorType) -> None:
    limits.require_tensor(tensor.typical.shape, tensor.dtype.bytes)
    for extent in tensor.shape:
        if (is_possible := extent >= 0) is not True:
            require(is_possible, f"needs the impossible shape {listed(tensor.shape)}")


def listed(extents: Sequence[int]) -> str:
    return f"[{', '.join(map(str, extents))}]"


def constant(values: ArrayLike, dtype: DType | None = None) -> Tensor:
    if isinstance(values, Symbolic):
        result = TensorType((), dtype or DType.I64)
        return apply("hip.cast", integers(values), to=0, result=result)
    array = np.asarray(values)
    if dtype is not None:
        array = convert(array, dtype)
    return Tensor(TensorType.of(array), array)


def placeholder() -> Tensor:
    """Stands for a value that nothing reads."""
    return constant(False)


def integers(numbers: ArrayLike) -> Tensor:
    """Make a tensor of integers, which may be symbolic."""
    array = np.asarray(numbers)
    if array.dtype == object and symbols_in(*array.flat):
        return _extents(array, DType.I64)
    return constant(np.asarray(numbers, np.int64))


def _extents(expressions: Array, dtype: DType) -> Tensor:
    tensor = TensorType(expressions.shape, dtype)
    values = tuple(n if isinstance(n, Symbolic) else int(n) for n in expressions.flat)
    step = _step(EXTENTS, (), tensor, {"values": values})
    return Tensor(tensor, step=step, expressions=np.array(values, object).reshape(tensor.shape))


def apply(
    name: str, *inputs: Tensor | None, result: TensorType | None = None, **attributes: Any
) -> Tensor:
    """The first result of an op of the table. `result` is as for `table.build`."""
    step = _step(name, inputs, result, attributes)
    step.result_types = step.definition.infer(step)[:1]
    require_representable(step.result)
    return result_of(step)


def result_of(step: TensorOp) -> Tensor:
    """The op's result, folded if its inputs allow."""
    arrays = [x.elements for x in step.inputs if x is not None]
    known = [array for array in arrays if array is not None]
    tensor, folded = step.result, None
    if known and len(known) == len(arrays) and not tensor.symbols and not fails(step):
        is_symbolic = tensor.size and any(array.dtype == object for array in known)
        folded = (shape_folding if is_symbolic else folding).fold(step, known)
    if folded is not None and folded.dtype != object:
        return Tensor(tensor, folded)
    if folded is not None and tensor.dtype in INTEGERS:
        return _extents(folded, tensor.dtype)
    return Tensor(tensor, step=step, expressions=folded)


def fails(step: TensorOp) -> bool:
    """Whether it is known to be given bad data. That is an error only if it comes to be run."""
    if (demand := step.demand) is None:
        return False
    values = step.inputs[demand.input].elements  # type: ignore[union-attr]
    return values is not None and demand.objection(values) is not None


def apply_all(name: str, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    """Every result of an op of the table. It is never folded."""
    step = _step(name, inputs, None, attributes)
    step.result_types = step.definition.infer(step)
    return [Tensor(tensor, step=step, number=n) for n, tensor in enumerate(step.result_types)]


def _step(
    name: str,
    inputs: Sequence[Tensor | None],
    result: TensorType | None,
    attributes: dict[str, Any],
) -> TensorOp:
    row = TABLE[name]
    step = TensorOp(
        row,
        list(inputs),
        [TensorType((), DType.I1) if x is None else x.type for x in inputs],
        {key: attribute.default for key, attribute in row.attributes.items()} | attributes,
        [] if result is None else [result],
    )
    dtype = (step.types[row.inputs[0] == "condition"] if inputs else step.result).dtype
    if dtype not in row.dtypes:
        raise Error(f"does not take {dtype}")
    return step
