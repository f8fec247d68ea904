"""The transposed convolution: input `i` and tap `t` add to output `i*stride + t*dilation - lead`.

Outputs that are a whole number of strides apart, a *phase*, are reached by the same few taps. So
each phase is a plain convolution with those taps alone, and one batch of the op's product.
"""

import math
from dataclasses import dataclass

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, require_filters, require_uniform
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.elements.index import Index, Mask, mask_of, within
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import MatmulShape
from rocfuse.elements.terms import Dot, Literal, Term, apply, choose, converted
from rocfuse.types.datatypes import FLOATS, TensorType
from rocfuse.types.extents.symbolic import as_divisor, bounds


@dataclass(frozen=True)
class _TransposedAxis:
    slide: sliding.Slide
    outputs: int

    @property
    def phases(self) -> int:
        return min(self.slide.stride, bounds(self.outputs)[1])

    @property
    def phase_outputs(self) -> int:
        return -(-self.outputs // self.slide.stride)

    @property
    def tap_spacing(self) -> int:
        """How far apart the taps of one phase are."""
        return self.slide.stride // math.gcd(self.slide.stride, self.slide.dilation)

    @property
    def phase_taps(self) -> int:
        return -(-self.slide.taps // self.tap_spacing)

    def source(self, output: Index, number: Index) -> tuple[Index, Index, Mask]:
        """The input and the tap of an output's term `number`, and whether its phase has one."""
        stride, dilation, spacing = self.slide.stride, self.slide.dilation, self.tap_spacing
        common = stride // spacing
        phase = output % stride + self.slide.lead
        # The least tap for which `tap * dilation` and `phase` are congruent modulo the stride.
        first = phase // common * pow(dilation // common, -1, spacing) % spacing
        tap = first + number * spacing
        newest = output // stride + (phase - first * dilation) // stride
        exists = mask_of(self.slide.taps - 1 - tap, phase % common * -1)
        return newest - number * (dilation // common), tap, exists


def _axes(op: Op) -> list[_TransposedAxis]:
    slides, extras = sliding.slides(op), op["output_padding"]
    require(
        len(extras) == len(slides),
        f"needs {len(slides)} values in 'output_padding', not {len(extras)}",
    )
    require(min(extras) >= 0, "has a value below 0 in 'output_padding'")
    return [
        _TransposedAxis(s, s.stride * (s.extent - 1) + s.reach + extra - s.lead - s.trail)
        for s, extra in zip(slides, extras)
    ]


def _infer(op: Op) -> list[TensorType]:
    require_uniform(op)
    x, w, group = op.types[0], op.types[1], op["group"]
    extents = [axis.outputs for axis in _axes(op)]
    require_filters(op, transposed=True)
    for extent in extents:
        require(extent >= 1, "has pads that leave no output")
    filters = w.shape[1] * group
    if op.has(2):
        require_equal([filters], op.types[2].shape, f"needs a bias of {filters} elements")
    return [TensorType((x.shape[0], filters, *extents), x.dtype)]


def _product(op: Op) -> MatmulShape:
    axes, (channels, filters, *_) = _axes(op), op.types[1].shape
    batches = (op["group"], *(axis.phases for axis in axes))
    pixels = (op.result.shape[0], *(axis.phase_outputs for axis in axes))

    def position(batch: Index, pixel: Index, filter_: Index) -> Position:
        (group, *phases), (image, *steps) = unflatten(batch, batches), unflatten(pixel, pixels)
        places = (n * axis.slide.stride + phase for axis, n, phase in zip(axes, steps, phases))
        return Position.at(op.result.shape, (image, group * filters + filter_, *places))

    depth = channels // op["group"] * math.prod(axis.phase_taps for axis in axes)
    return MatmulShape(
        math.prod(batches), math.prod(pixels), filters, depth, op.result.dtype, position
    )


def _element(op: Op, site: Site) -> Element:
    axes, (channels, filters, *_) = _axes(op), op.types[1].shape
    image, filter_, *pixel = site.at.axes
    per_group, counts = channels // op["group"], [axis.phase_taps for axis in axes]
    k = site.fold_variable(per_group * math.prod(counts), *site.at.axes)
    if op[CHANNELS_INNERMOST]:
        *numbers, channel = unflatten(k.index, (*counts, per_group))
    else:
        channel, *numbers = unflatten(k.index, (per_group, *counts))
    places, taps, masks = zip(*map(_TransposedAxis.source, axes, pixel, numbers))
    exists = mask_of(*(condition for mask in masks for condition in mask))
    channel += filter_ // as_divisor(filters) * per_group
    # A missing tap zeroes the sample too, which may be infinite.
    sample = yield from _factor(op, 0, (image, channel, *places), exists)
    weight = yield from _factor(op, 1, (channel, filter_ % as_divisor(filters), *taps), exists)
    dot = Dot(op.result.dtype.widened, k, sample, weight)
    if not op.has(2):
        return converted(dot, op.result.dtype)
    bias = yield site.read(2, Position.at(op.types[2].shape, [filter_]))
    return apply(op.result.dtype, lambda _, total, b: total + b, dot, bias)


def _factor(op: Op, number: int, axes: tuple[Index, ...], exists: Mask) -> Element:
    """Read zero outside the input. The site's mask is omitted: it would tie a weight to a pixel."""
    shape = op.types[number].shape
    inside = mask_of(*exists, *(c for axis, n in zip(axes, shape) for c in within(axis, n)))
    term: Term = yield Read(number, Position.at(shape, axes), inside)
    return choose(inside, term, Literal(term.dtype, 0))


ROWS = (
    Definition(
        "hip.conv_transpose",
        Kind.CONTRACTION,
        ("x", "w", "bias?"),
        _infer,
        _element,
        {
            **sliding.ATTRIBUTES,
            "output_padding": Attribute("list"),
            "group": Attribute("i64"),
            CHANNELS_INNERMOST: Attribute("bool", False),
        },
        FLOATS,
        product=_product,
        traits=Trait.CONVOLUTION,
    ),
)
