"""A TOSA op as a rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Array, DType, TensorType

CONST = "tosa.const"
CONST_SHAPE = "tosa.const_shape"

# These are the attributes that the rules honour. An op with any other is not converted.
# Sums are at least as wide as `acc_type` asks, and are direct, which meets either `local_bound`.
# The types of a rescale's operands say what `scale32` and `per_channel` do.
_BY_OPS = {
    "const const_shape": "values",
    "maximum minimum": "nan_mode",
    "clamp": "min_val max_val nan_mode",
    "arithmetic_right_shift": "round",
    "concat reverse reduce_sum reduce_product reduce_any reduce_all": "axis",
    "argmax reduce_max reduce_min": "axis nan_mode",
    "cast": "input_unsigned",
    "transpose": "perms",
    "resize": "mode",
    "matmul": "acc_type",
    "conv2d conv3d": "pad stride dilation acc_type local_bound group",
    "depthwise_conv2d": "pad stride dilation acc_type local_bound",
    "custom": "domain_name operator_name implementation_attrs",
    "transpose_conv2d": "out_pad stride acc_type local_bound",
    "max_pool2d": "kernel stride pad nan_mode",
    "avg_pool2d": "kernel stride pad acc_type",
    "rescale": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
}
_KNOWN = {f"tosa.{op}": names.split() for ops, names in _BY_OPS.items() for op in ops.split()}


def unknown_attribute(operation: ir.Operation) -> str | None:
    return complaint_about(operation, _KNOWN.get(operation.name, ()))


def declared_type(value: ir.Value) -> TensorType:
    tensor = mlir.describe(value.type)
    if tensor is None or tensor.dtype.is_fp8:
        raise Unsupported(f"has the unsupported type {value.type}")
    return tensor


def static_type(value: ir.Value) -> TensorType:
    """The extents may be symbolic, but none is a `?` without a name."""
    if not (tensor := declared_type(value)).is_static:
        raise Unsupported(f"has the dynamic shape {tensor}")
    return tensor


def dtype_of(value: ir.Value) -> DType:
    return static_type(value).dtype


class TosaNode:
    """Users are converted before producers, so the ops that give its operands are still TOSA."""

    def __init__(self, operation: ir.Operation, build: Builder) -> None:
        self.operation = operation
        self.name: str = operation.name
        self.inputs: list[ir.Value] = list(operation.operands)
        self.build = build

    @property
    def x(self) -> ir.Value:
        return self.inputs[0]

    @property
    def result(self) -> TensorType:
        """Only idioms may use this. Rules are also run to find the shape, so they cannot."""
        return static_type(self.operation.results[0])

    @property
    def dtype(self) -> DType:
        return declared_type(self.operation.results[0]).dtype

    def __getitem__(self, name: str) -> Any:
        """A number, a tuple of them, or the name of an enum's case. None if it is absent."""
        if name not in self.operation.attributes:
            return None
        attribute = self.operation.attributes[name]
        if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr):
            return tuple(attribute)
        if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr):
            return attribute.value
        return str(attribute).rpartition("<")[2].removesuffix(">")

    @property
    def ignores_nan(self) -> bool:
        return bool(self["nan_mode"] == "IGNORE" and dtype_of(self.x).is_float)

    def producer(self, value: ir.Value, *names: str) -> TosaNode | None:
        operation = mlir.defining_op(value)
        if operation is None or operation.name not in names or unknown_attribute(operation):
            return None
        return TosaNode(operation, self.build)

    def as_hip_constant(self) -> ir.Value:
        """Convert a `tosa.const`. The two ops share their data."""
        values = self.operation.attributes["values"]
        if values.type != mlir.tensor_type(self.result):
            raise Unsupported(f"holds {values.type} for a result of {self.result}")
        return mlir.create("hip.constant", (), values.type, value=values)

    def contents(self, value: ir.Value) -> Array | None:
        constant = self.producer(value, CONST)
        with suppress(Error):  # a resource that was elided
            return constants.inline_value(constant.as_hip_constant() if constant else value)
        return None

    def number(self, value: ir.Value) -> float | None:
        """What fills `value`, if it is a constant with one number stored."""
        array = self.contents(value)
        if array is None or not array.size or (array.size > 1 and any(array.strides)):
            return None
        return constants.first_element(array)

    def required_number(self, value: ir.Value, what: str) -> float:
        if (number := self.number(value)) is None:
            raise Unsupported(f"needs a constant for its {what}")
        return number

    def extents(self, shape: ir.Value) -> tuple[int, ...]:
        """The values of a `!tosa.shape`."""
        constant = self.producer(shape, CONST_SHAPE)
        if constant is None:
            raise Unsupported(f"needs its shapes to come from '{CONST_SHAPE}'")
        # The bindings take an `index` to be unsigned.
        return tuple((n + 2**63) % 2**64 - 2**63 for n in constant.operation.attributes["values"])

    def apply(
        self, name: str, *inputs: ir.Value | float | Sequence[int], **options: Any
    ) -> ir.Value:
        """A `hip` op. A number takes the type of the last tensor, and a list is of i64."""
        dtype = [dtype_of(x) for x in inputs if isinstance(x, ir.Value)][-1]

        def operand(x: ir.Value | float | Sequence[int]) -> ir.Value:
            if isinstance(x, int | float):
                return self.build.scalar(x, dtype)
            return x if isinstance(x, ir.Value) else self.build.integers(x)

        return self.build.op(name, *map(operand, inputs), **options)

    def clamped(self, x: ir.Value, least: float, most: float) -> ir.Value:
        return self.apply("hip.min", self.apply("hip.max", x, least), most)

    def centred(self, x: ir.Value, zero_point: ir.Value, dtype: DType) -> ir.Value:
        """`x - zero_point` in `dtype`. Only integers have a zero point."""
        wide = self.build.cast(x, dtype)
        if dtype_of(x).is_float or self.number(zero_point) == 0:
            return wide
        return self.apply("hip.sub", wide, self.build.cast(zero_point, dtype))


Rule = Callable[[TosaNode], ir.Value]
Rules = Mapping[str, Rule]
