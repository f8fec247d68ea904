"""A kernel's ops as plain data, so that a machine with no MLIR can run the reference on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference.application import Application
from rocfuse.runtime.format.packing import raw_bytes
from rocfuse.types.datatypes import Array, TensorType


@dataclass(frozen=True)
class Constant:
    type: TensorType
    data: bytes
    """All its elements, or the one that fills it."""

    @staticmethod
    def of(array: Array) -> "Constant":
        rows = raw_bytes(array).reshape(array.size, array.itemsize)
        kept = rows[:1] if (rows == rows[:1]).all() else rows
        return Constant(TensorType.of(array), kept.tobytes())

    def array(self) -> Array:
        elements = np.frombuffer(self.data, self.type.dtype.numpy)
        return np.broadcast_to(elements, self.type.size).reshape(self.type.shape)


@dataclass(frozen=True)
class ListedOp:
    op: Application
    inputs: tuple[int | None, ...]


@dataclass(frozen=True)
class Listing:
    """The arguments and then each step's results count up from 0, and constants back from -1."""

    arguments: tuple[TensorType, ...]
    constants: tuple[Constant, ...]
    steps: tuple[ListedOp, ...]
    results: tuple[int, ...]

    def result_types(self) -> list[TensorType]:
        computed = (result for step in self.steps for result in step.op.results)
        types = [*self.arguments, *computed, *(constant.type for constant in self.constants)]
        return [types[number] for number in self.results]

    @np.errstate(all="ignore")
    def expect(self, inputs: Sequence[Array], fast: bool) -> list[Expectation]:
        values = list(map(Expectation.exactly, inputs))

        def value(number: int) -> Expectation:
            is_constant = number < 0
            return (
                Expectation.exactly(self.constants[number].array())
                if is_constant
                else values[number]
            )

        for step in self.steps:
            # JSON has turned the tuples into lists.
            named = {
                k: tuple(v) if isinstance(v, list) else v for k, v in step.op.attributes.items()
            }
            operands = [None if number is None else value(number) for number in step.inputs]
            values += replace(step.op, attributes=named).expect(operands, fast)
        return list(map(value, self.results))
