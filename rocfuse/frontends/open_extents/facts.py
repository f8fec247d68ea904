"""What is known of a function's values, as its ops are visited in order."""

from dataclasses import dataclass, field

from rocfuse import mlir
from rocfuse.dialects import constants, host
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Unsupported
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.read_backs import ReadBacks
from rocfuse.frontends.vocabulary.shape_folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DYNAMIC, Array
from rocfuse.types.extents.symbolic import surely


def is_unnamed(value_type: ir.Type) -> bool:
    """Whether it is a tensor with a `?` that stands for nothing yet."""
    is_open = isinstance(value_type, ir.RankedTensorType) and not value_type.has_static_shape
    return is_open and (tensor := mlir.describe(value_type)) is not None and DYNAMIC in tensor.shape


@dataclass
class Facts:
    build: Builder
    read_backs: ReadBacks | None = None
    """This is None if the function's host cannot read an extent back."""
    numbers: dict[ir.Value, int] = field(default_factory=dict)
    """The known values of indices and other scalars."""
    elements: dict[ir.Value, Array] = field(default_factory=dict)
    """Small tensors that are computed from extents."""
    failures: dict[ir.Value, Error] = field(default_factory=dict)
    """The reason for each value that is not known."""
    stacks: dict[ir.Value, list[Tensor]] = field(default_factory=dict)
    """The parts, each after the last, that have been inserted into an empty tensor."""
    _values: dict[Tensor, ir.Value] = field(default_factory=dict)

    def why_unknown(self, value: ir.Value) -> Error:
        return self.failures.get(value) or Unsupported(
            "needs an extent that does not follow from the shapes of the inputs"
        )

    def number(self, value: ir.Value) -> int:
        if value not in self.numbers:
            raise self.why_unknown(value)
        return self.numbers[value]

    def tensor(self, value: ir.Value) -> Tensor:
        """Wrap `value` as a Tensor of the rules' vocabulary, which folds what it can."""
        described = mlir.describe(value.type)
        if described is None or not described.is_static:
            raise self.why_unknown(value)
        array, source = self.elements.get(value), constants.constant_op(value)
        is_small = surely(described.size <= MOST_ELEMENTS)
        if source and is_small and constants.parameter_name(source) is None:
            array = constants.inline_value(value)
        is_plain = array is not None and array.dtype != object
        tensor = Tensor(described, array) if is_plain else Tensor(described, expressions=array)
        self._values[tensor] = value
        return tensor

    def contents(self, value: ir.Value) -> Array:
        array = self.elements[value] if value in self.elements else self.tensor(value).elements
        if array is None:
            raise self.why_unknown(value)
        return array

    def emit_read_backs(self) -> None:
        for x in self.read_backs.take_pending() if self.read_backs else ():
            [scalar] = emit(self.build, self._values, [x.scalar])
            host.read_back(scalar, x.extent, x.what)

    def replace(self, old: ir.Value, new: Tensor) -> ir.Value:
        [value] = emit(self.build, self._values, [new])
        old.replace_all_uses_with(value)
        if new.elements is not None and new.size <= MOST_ELEMENTS:
            self.elements[value] = new.elements
        return value
