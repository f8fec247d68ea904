"""Where in its input each result of a Resize lies.

onnxruntime works that out in f32, whose rounding decides the neighbour that a scale such as 0.6
picks. The same steps are taken here: they fold for a fixed axis, and run in a kernel otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rocfuse.frontends.onnx.node import Node
from rocfuse.frontends.vocabulary.operations import cast, iota, where
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import greatest

_NEAR_A_TIE = 1e-6
"""A place this close to halfway between two elements counts as halfway."""


@dataclass(frozen=True)
class ResizedAxis:
    number: int
    old: int
    new: int
    scale: float | None
    """None stands for `new / old`, where that depends on a symbol."""
    start: float = 0.0
    end: float = 1.0
    """The region of interest, as fractions of the axis."""

    @property
    def factor(self) -> Tensor:
        if self.scale is None:
            return _divided(_real(self.new), _real(greatest(self.old, 1)))
        return _real(self.scale)


def _real(number: float) -> Tensor:
    return constant(number, DType.F32)


def _divided(a: Tensor, b: Tensor) -> Tensor:
    """The correctly rounded quotient, even under fast numerics.

    No quotient of two f32 is so near a tie that the two roundings in f64 could move it across.
    """
    return cast(cast(a, DType.F64) * apply("hip.reciprocal", cast(b, DType.F64)), DType.F32)


def _half_pixel(a: ResizedAxis, x: Tensor) -> Tensor:
    return _divided(x + 0.5, a.factor) - 0.5


def _symmetric(a: ResizedAxis, x: Tensor) -> Tensor:
    old = _real(a.old)
    offset = old * 0.5 * (1 - _divided(_real(a.new), a.factor * old))
    offset, x, factor = (cast(y, DType.F64) for y in (offset, x, a.factor))
    return cast(offset + (x + 0.5) / factor - 0.5, DType.F32)


def _spread(a: ResizedAxis, x: Tensor) -> Tensor:
    return _divided(x * _real(a.old - 1), _real(greatest(a.new - 1, 1)))


def _cropped(a: ResizedAxis, x: Tensor) -> Tensor:
    start, end = _real(a.start), _real(a.end)
    if a.new == 1:
        return x + (start + end) * ((a.old - 1) / 2)
    return start * (a.old - 1) + _spread(a, x * (end - start))


COORDINATES: dict[str, Callable[[ResizedAxis, Tensor], Tensor]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda a, x: where(integers(a.new) > 1, _half_pixel(a, x), 0),
    "align_corners": _spread,
    "asymmetric": lambda a, x: _divided(x, a.factor),
    "tf_half_pixel_for_nn": lambda a, x: _divided(x + 0.5, a.factor),
    "tf_crop_and_resize": _cropped,
}

ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda fraction: fraction - 0.5 > _NEAR_A_TIE,
    "round_prefer_ceil": lambda fraction: fraction - 0.5 >= -_NEAR_A_TIE,
    "floor": lambda _: constant(False),
    "ceil": lambda fraction: fraction > 0,
}
"""Whether a place goes to the element after it."""


def transform_of(node: Node) -> str:
    return str(node.get("coordinate_transformation_mode", "asymmetric"))


def rounding_of(node: Node, axis: ResizedAxis) -> str:
    """Before opset 11 there is no attribute, and an axis is resized by a scale."""
    return str(node.get("nearest_mode") or ("ceil" if (axis.scale or 1) < 1 else "floor"))


def places_of(node: Node, axis: ResizedAxis) -> Tensor:
    """They may lie outside the input."""
    return COORDINATES[transform_of(node)](axis, iota(axis.new, DType.F32))


def split(axis: ResizedAxis, places: Tensor) -> tuple[Tensor, Tensor]:
    """The element at or before each place, and the fraction beyond it, once brought inside."""
    inside = places.maximum(0).minimum(_real(axis.old - 1))
    below = apply("hip.floor", inside)
    return cast(below, DType.I64), inside - below


def nearest(node: Node, axis: ResizedAxis, places: Tensor) -> Tensor:
    below, fraction = split(axis, places)
    return below + cast(ROUNDINGS[rounding_of(node, axis)](fraction), DType.I64)
