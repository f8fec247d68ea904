"""The transposed convolution: input `i` and tap `t` add to output `i*stride + t*dilation - lead`.

Outputs that are a whole number of strides apart, a *phase*, are reached by the same few taps. So
each phase is a plain convolution with those taps alone, and one batch of the op's product. A phase
with fewer taps than the others has them at the start of K, where its sum can stop early.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, require_filters, require_uniform
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.elements.index import Index, Mask, constant, lesser, mask_of, never_holds, within
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import MatmulShape, Window, WindowAxis
from rocfuse.elements.terms import Dot, Literal, Term, apply, choose, converted
from rocfuse.types.datatypes import FLOATS, TensorType
from rocfuse.types.extents.symbolic import as_divisor, bounds, symbols_in


@dataclass(frozen=True)
class TransposedAxis:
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
        phase, first = output % stride + self.slide.lead, self._first_tap(output)
        tap = first + number * spacing
        newest = output // stride + (phase - first * dilation) // stride
        exists = mask_of(self.slide.taps - 1 - tap, phase % common * -1)
        return newest - number * (dilation // common), tap, exists

    def _first_tap(self, output: Index) -> Index:
        """The least tap that, once dilated, is a whole number of strides from the output."""
        common = self.slide.stride // self.tap_spacing
        phase = output % self.slide.stride + self.slide.lead
        inverse = pow(self.slide.dilation // common, -1, self.tap_spacing)
        return phase // common * inverse % self.tap_spacing

    def lacks_a_tap(self, output: Index) -> Index:
        """1 if the output's phase has one tap fewer than `phase_taps`, or else 0."""
        last = self._first_tap(output) + (self.phase_taps - 1) * self.tap_spacing
        return (last - self.slide.taps + 1).at_least(0).at_most(1)

    def phase(self, number: Index) -> Index:
        """Phases with more taps come first, so that short ones fill the end of a launch."""
        is_uneven = self.slide.taps % self.tap_spacing and self.phases == self.slide.stride
        return (number - self.slide.lead) % self.phases if is_uneven else number

    def tap_counts(self) -> list[int]:
        outputs = (self.phase(constant(number)) for number in range(self.phases))
        terms = [constant(number) for number in range(self.phase_taps)]
        return [sum(not never_holds(self.source(x, n)[2]) for n in terms) for x in outputs]


def _axes(op: Op) -> list[TransposedAxis]:
    slides, extras = sliding.slides(op), op["output_padding"]
    require(
        len(extras) == len(slides),
        f"needs {len(slides)} values in 'output_padding', not {len(extras)}",
    )
    require(min(extras) >= 0, "has a value below 0 in 'output_padding'")
    return [
        TransposedAxis(s, s.stride * (s.extent - 1) + s.reach + extra - s.lead - s.trail)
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
        places = (n * x.slide.stride + x.phase(phase) for x, n, phase in zip(axes, steps, phases))
        return Position.at(op.result.shape, (image, group * filters + filter_, *places))

    most = math.prod(axis.phase_taps for axis in axes)
    sizes = math.prod(batches), math.prod(pixels), filters, channels // op["group"] * most
    window = _window(op, axes)
    if not op[CHANNELS_INNERMOST] and most > 1:
        return MatmulShape(*sizes, op.result.dtype, position, window=window)
    counts = itertools.product(*(axis.tap_counts() for axis in axes))
    shares = tuple(Fraction(math.prod(each), most) for each in counts)
    return MatmulShape(*sizes, op.result.dtype, position, shares_of_k=shares, window=window)


def _window(op: Op, axes: Sequence[TransposedAxis]) -> Window | None:
    """A phase's first term reads the newest input, so a window's taps count the other way."""
    channels, _, *taps = op.types[1].shape
    if symbols_in(channels, *taps) or any(x.slide.dilation > 1 for x in axes):
        return None
    if any(x.slide.taps % x.slide.stride for x in axes):
        return None
    per_group, batches = channels // op["group"], (op["group"], *(x.phases for x in axes))

    def sample(batch: Index, image: Index, channel: Index, *places: Index) -> list[Index]:
        group, *phases = unflatten(batch, batches)
        oldest = (x.source(phase, constant(x.phase_taps - 1))[0] for x, phase in zip(axes, phases))
        return [image, group * per_group + channel, *(a + b for a, b in zip(oldest, places))]

    def weight(batch: Index, filter_: Index, channel: Index, *taps: Index) -> list[Index]:
        group, *phases = unflatten(batch, batches)
        own = (x.source(phase, x.phase_taps - 1 - n)[1] for x, phase, n in zip(axes, phases, taps))
        return [group * per_group + channel, filter_, *own]

    sliding_axes = tuple(WindowAxis(x.phase_outputs, x.phase_taps) for x in axes)
    images = op.result.shape[0]
    return Window(images, per_group, sliding_axes, op[CHANNELS_INNERMOST], sample, weight)


def _tap_numbers(axes: Sequence[TransposedAxis], pixel: Sequence[Index], n: Index) -> list[Index]:
    """Split `n` into digits whose bases are the tap counts of the pixel's own phase."""
    numbers: list[Index] = []
    for axis, output in zip(axes[:0:-1], pixel[:0:-1]):
        is_short, full = axis.lacks_a_tap(output), axis.phase_taps
        short = max(full - 1, 1)
        numbers.insert(0, _either(is_short, n % short, n % full))
        n = _either(is_short, n // short, n // full)
    return [n, *numbers]


def _either(flag: Index, a: Index, b: Index) -> Index:
    """`a` where `flag` is 1, and `b` where it is 0. Neither may be negative."""
    if a == b or not flag.factors:
        return a if flag.constant else b
    parts = lesser(a, flag * a.high) + lesser(b, (1 - flag) * b.high)
    return parts.at_least(0).at_most(max(a.high, b.high))


def _element(op: Op, site: Site) -> Element:
    axes, (channels, filters, *_) = _axes(op), op.types[1].shape
    image, filter_, *pixel = site.at.axes
    per_group, counts = channels // op["group"], [axis.phase_taps for axis in axes]
    k = site.fold_variable(per_group * math.prod(counts), *site.at.axes)
    if op[CHANNELS_INNERMOST]:
        number, channel = unflatten(k.index, (math.prod(counts), per_group))
        numbers = _tap_numbers(axes, pixel, number.at_most(math.prod(counts) - 1))
    else:
        channel, *numbers = unflatten(k.index, (per_group, *counts))
    places, taps, masks = zip(*map(TransposedAxis.source, axes, pixel, numbers))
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
