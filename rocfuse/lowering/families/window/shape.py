"""The sizes and layouts that a window's config is chosen by."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST
from rocfuse.elements.terms import Apply, Dot, terms_under
from rocfuse.lowering.analysis import access
from rocfuse.lowering.families.window.stencil import CHANNEL, Stencil
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.types.extents.symbolic import content, typical
from rocfuse.types.extents.values import Values, substitute


@dataclass(frozen=True)
class Axis:
    """Each run of `phases` results reads `taps` places, and the next run's are `stride` further."""

    results: int
    samples: int
    taps: int
    stride: int
    dilation: int
    phases: int = 1
    """Only a transposed convolution has several, each with its own weights."""

    def places(self, results: int, taps: int) -> int:
        """How many samples these neighbouring results need for these neighbouring taps."""
        runs = range(access.ceil_div(results, self.phases))
        places = {n * self.stride + tap * self.dilation for n in runs for tap in range(taps)}
        count = len(places) + (self.phases > 1 and self.taps > 1)
        # Along a whole axis, the padding is known when compiling, and is not loaded.
        return min(count, self.samples) if results >= self.results and taps >= self.taps else count


@dataclass(frozen=True)
class WindowShape:
    images: int
    channels: int
    axes: tuple[Axis, ...]
    sources: int
    """The input's channels that one result reads."""
    filters: int
    """The results' channels that read the same ones."""
    sources_innermost: bool
    has_weights: bool
    has_weight_vectors: bool
    """Whether the weights of neighbouring results' channels are neighbours."""
    epilogue: int
    """The ops between a sum and its stores."""
    element_bytes: int
    channel_vector: int
    """The longest vector that divides the channels."""
    column_vector: int
    """The longest vector that divides the rows of the input."""
    reads_along_channels: bool
    writes_along_channels: bool

    @staticmethod
    def of(stencil: Stencil) -> "WindowShape":
        op, channel = stencil.window.op, stencil.formulas.space[CHANNEL]
        (images, channels, *pixels), x = op.result.shape, op.types[0]
        is_transposed, groups = op.name == "hip.conv_transpose", op.attributes.get("group")
        axes = (
            Axis(n, s.extent, access.ceil_div(s.taps, s.stride), 1, s.dilation, s.stride)
            if is_transposed
            else Axis(n, s.extent, s.taps, s.stride, s.dilation)
            for n, s in zip(pixels, sliding.slides(op))
        )
        weights = access.loads_under(stencil.core.operands[1:])
        later = set(stencil.formulas.terms) - set(terms_under([stencil.core]))
        return WindowShape(
            images,
            channels,
            tuple(axes),
            sources=typical(x.shape[1]) // groups if groups else 1,
            filters=channels // groups if groups else 1,
            sources_innermost=bool(op.attributes.get(CHANNELS_INNERMOST)),
            has_weights=isinstance(stencil.core, Dot),
            has_weight_vectors=all(load.offset.stride(channel) in (0, 1) for load in weights),
            epilogue=sum(isinstance(term, Apply) for term in later),
            element_bytes=x.dtype.bytes,
            channel_vector=math.gcd(content(channels), VECTOR_BYTES // x.dtype.bytes),
            column_vector=math.gcd(
                content(x.shape[stencil.column_axis]), VECTOR_BYTES // x.dtype.bytes
            ),
            reads_along_channels=stencil.reads_along_channels,
            writes_along_channels=stencil.writes_along_channels,
        )

    @property
    def typical(self) -> "WindowShape":
        return self._resized(lambda extent: max(typical(extent), 1))

    def at(self, values: Values) -> "WindowShape":
        return self._resized(lambda extent: substitute(extent, values))

    def _resized(self, resize: Callable[[int], int]) -> "WindowShape":
        axes = tuple(
            replace(x, results=resize(x.results), samples=resize(x.samples)) for x in self.axes
        )
        return replace(self, images=resize(self.images), channels=resize(self.channels), axes=axes)

    @property
    def pixels(self) -> list[int]:
        return [axis.results for axis in self.axes]

    @property
    def digits(self) -> tuple[int, ...]:
        """The extents that a sum counts through, outermost first."""
        taps = tuple(axis.taps for axis in self.axes)
        return (*taps, self.sources) if self.sources_innermost else (self.sources, *taps)

    def covered(self, steps: int) -> tuple[int, list[int]]:
        """The channels, and the taps along each axis, that the first `steps` of a sum cover."""
        box: list[int] = []
        for digit in reversed(self.digits):
            box.insert(0, min(steps, digit))
            steps = access.ceil_div(steps, digit)
        return (box[-1], box[:-1]) if self.sources_innermost else (box[0], box[1:])
