"""Replays, in NumPy, the steps that turn a model's weights into the kernels' weight buffers."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from rocfuse.runtime.format.manifest import PackingStep
from rocfuse.support.errors import Error
from rocfuse.types import arrays
from rocfuse.types.datatypes import BYTES, Array, DType, Shape

LAYOUT = frozenset({"reshape", "transpose", "broadcast", "slice", "pad", "concat"})
OPS = frozenset({*LAYOUT, "cast", "unpack", "reduce_max", "reduce_sum", *arrays.ARITHMETIC})
"""Every value that `PackingStep.op` can have."""
_COARSE_IN_F16 = 2.0**-17
"""Below this, f16 keeps fewer digits of a number than bf16 does."""
_NEGLIGIBLE = 2.0**-41
"""The product of this and the largest f16 rounds to zero in f16."""


def takes(op: str, source: DType, result: DType) -> bool:
    """Whether a step gives the bits of a kernel on these types."""
    if op in LAYOUT:
        return True
    if source.is_bool or result.is_bool:
        return False
    if op == "unpack":
        return result in BYTES
    if op == "reduce_sum":
        return not result.is_float  # a float sum depends on its order
    return result.is_float or op in ("cast", *arrays.WRAPPING)


def pack(
    steps: Sequence[PackingStep], sources: Mapping[str, Array], wanted: Collection[str]
) -> Iterator[tuple[str, Array]]:
    """Yields each wanted array, contiguous, as soon as it is made.

    An intermediate lives only until its last use, so a caller that drops each array after
    uploading it never holds a second copy of the model. Arrays may share memory with `sources`.
    """
    steps = steps_for(steps, wanted)
    uses = Counter(name for step in steps for name in step.inputs)
    live = dict(sources)
    for name in wanted:
        if name in sources:
            yield name, contiguous(sources[name])
    for step in steps:
        live[step.result] = evaluate(step, [live[name] for name in step.inputs])
        if step.result in wanted:
            yield step.result, contiguous(live[step.result])
        uses.subtract(step.inputs)
        for name in {*step.inputs, step.result}:
            if not uses[name]:
                del live[name]


def steps_for(steps: Sequence[PackingStep], wanted: Collection[str]) -> list[PackingStep]:
    """The steps that the wanted arrays depend on, in order."""
    needed = set(wanted)
    kept = []
    for step in reversed(steps):
        if step.result in needed:
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def evaluate(step: PackingStep, inputs: Sequence[Array]) -> Array:
    """Compute one step's result, which may be a view of an input."""
    dtype = step.type.dtype
    if step.op in LAYOUT:
        # Moving integers keeps every bit: NaN payloads, and bools that are neither 0 nor 1.
        return _rearrange(step, [_bits(array) for array in inputs]).view(dtype.numpy)
    with np.errstate(all="ignore"):
        if step.op == "cast":
            if check := step.attributes.get("check"):
                _require_fit(step.inputs[0], inputs[0], dtype, check)
            return arrays.convert(inputs[0], dtype)
        if step.op == "unpack":
            return arrays.unpacked(inputs[0], step.attributes["bits"], step.type.shape)
        if step.op == "reduce_max":
            return _greatest(inputs[0], step.type.shape)
        if step.op == "reduce_sum":
            return np.asarray(
                inputs[0].sum(_unit_axes(step.type.shape), dtype.numpy, keepdims=True)
            )
        result = np.asarray(arrays.ARITHMETIC[step.op](*map(arrays.widened, inputs)))
    return np.broadcast_to(arrays.convert(result, dtype), step.type.shape)


def contiguous(array: Array) -> Array:
    """The same bits in row-major order, copied only if they are not so already."""
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    return _bits(array).copy(order="C").view(array.dtype)


def raw_bytes(array: Array) -> Array:
    """An array's bytes in row-major order, as a vector."""
    # Bytes need no alignment, and the weights inside an ONNX file have none.
    return (array if array.flags.c_contiguous else contiguous(array)).reshape(-1).view(np.uint8)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _rearrange(step: PackingStep, inputs: Sequence[Array]) -> Array:
    source, shape, attributes = inputs[0], step.type.shape, step.attributes
    match step.op:
        case "reshape":
            return source.reshape(shape)
        case "transpose":
            return source.transpose(attributes["perm"])
        case "broadcast":
            return np.broadcast_to(source, shape)
        case "concat":
            return np.concatenate(inputs, axis=attributes["axis"])
        case "slice":
            return arrays.strided(source, attributes["starts"], attributes["steps"], shape)
        case _:
            padded = np.zeros(shape, source.dtype)
            inside = (slice(b, b + n) for b, n in zip(attributes["before"], source.shape))
            arrays.window(padded, inside)[...] = source
            return padded


def _require_fit(name: str, array: Array, dtype: DType, check: str) -> None:
    """A factor that the type cannot hold would spoil products that it can."""
    largest = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
    is_huge = np.isinf(arrays.convert(np.asarray(largest), dtype))
    is_tiny = check == "range" and dtype is DType.F16 and _NEGLIGIBLE < largest < _COARSE_IN_F16
    if is_huge or is_tiny:
        raise Error(
            f"weight '{name.partition('@')[0]}' is too {'large' if is_huge else 'small'} for "
            f"{dtype}: the largest of its elements comes to {largest:.3g}; "
            f"compile the model {'with dtype bf16, or ' * (dtype is DType.F16)}without a dtype"
        )


def _unit_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, extent in enumerate(shape) if extent == 1)


def _greatest(array: Array, shape: Shape) -> Array:
    """Take the maximum over the axes that have extent 1 in `shape`."""
    axes = _unit_axes(shape)
    greatest = np.asarray(array.max(axes, keepdims=True))
    # Kernels order -0 below +0.
    is_positive = ~np.signbit(array).all(axes, keepdims=True)
    return np.where(is_positive, np.abs(greatest), greatest)
