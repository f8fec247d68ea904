"""The geometry of a window that slides over spatial axes, for convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse.dialects.definition import Attribute, Op
from rocfuse.dialects.ops.rules import require, spell
from rocfuse.elements.index import Index, Mask, mask_of, within
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import least

ATTRIBUTES = dict.fromkeys(("kernel_shape", "strides", "pads", "dilations"), Attribute("list"))


@dataclass(frozen=True)
class Slide:
    """The window's geometry along one spatial axis."""

    extent: int
    taps: int
    stride: int
    dilation: int
    lead: int
    trail: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def steps(self, ceil: bool = False) -> int:
        room = self.extent + self.lead + self.trail - self.reach
        if not ceil:
            return room // self.stride + 1
        # The last window must start inside the input or its leading pad.
        return least(-(-room // self.stride), (self.extent + self.lead - 1) // self.stride) + 1


def slides(op: Op) -> list[Slide]:
    spatial = op.types[0].shape[2:]
    rank = len(spatial)
    require(rank >= 1, f"needs an input of rank 3 or more, not {op.types[0]}")
    for name in ATTRIBUTES:
        wanted, least = (2 * rank, 0) if name == "pads" else (rank, 1)
        require(len(op[name]) == wanted, f"needs {wanted} values in '{name}', not {len(op[name])}")
        require(min(op[name]) >= least, f"has a value below {least} in '{name}'")
    columns = op["kernel_shape"], op["strides"], op["dilations"], op["pads"], op["pads"][rank:]
    return [Slide(*axis) for axis in zip(spatial, *columns)]


def output_extents(axes: Sequence[Slide], ceil: bool = False) -> Shape:
    extents = tuple(axis.steps(ceil) for axis in axes)
    window = spell(tuple(axis.reach for axis in axes))
    for extent in extents:
        require(extent >= 1, f"has a window of {window} that is larger than its padded input")
    return extents


def tap_places(
    axes: Sequence[Slide], outputs: Sequence[Index], taps: Sequence[Index]
) -> tuple[list[Index], Mask]:
    """Where a tap of an output's window lies in the input, and whether that is inside it."""
    places = [o * a.stride + t * a.dilation - a.lead for a, o, t in zip(axes, outputs, taps)]
    return places, mask_of(*(c for a, p in zip(axes, places) for c in within(p, a.extent)))
