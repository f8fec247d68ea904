"""The attributes of TOSA ops that the rules honour. An op with any other is not converted."""

from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.mlir import ir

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
    "conv2d conv3d depthwise_conv2d": "pad stride dilation acc_type local_bound",
    "transpose_conv2d": "out_pad stride acc_type local_bound",
    "max_pool2d": "kernel stride pad nan_mode",
    "avg_pool2d": "kernel stride pad acc_type",
    "rescale": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
}
_KNOWN = {f"tosa.{op}": names.split() for ops, names in _BY_OPS.items() for op in ops.split()}


def complaint(operation: ir.Operation) -> str | None:
    return complaint_about(operation, _KNOWN.get(operation.name, ()))
