"""What a tiled product loses, beyond the arithmetic, when an op is fused into its left operand.

A plain operand is one aligned vector load for each piece, which goes to LDS untouched. Most views
keep that, and cost nothing. The shares below were measured on an H200.
"""

import math
from dataclasses import dataclass, replace
from itertools import count, groupby

from rocfuse import mlir
from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.index import Var
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site, answered
from rocfuse.elements.spaces import MatmulShape
from rocfuse.elements.terms import Load, Term, terms_under
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.lowering.families.gemm.model import (
    is_aligned,
    modelled_seconds,
    patch_of,
    tile_count,
)
from rocfuse.lowering.families.gemm.routing import is_matrix_vector
from rocfuse.lowering.tile.parts import parts_of
from rocfuse.passes.fusion.by_cost.state import view_of
from rocfuse.passes.fusion.graph import FusionNode, FusionValue
from rocfuse.passes.infra.channel_axes import wants_channels_last
from rocfuse.targets import cost
from rocfuse.targets.architectures import VECTOR_BYTES, architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in

_WITHOUT_COPIES = 0.3
"""How much longer a product takes, as a share, if its operand must pass through registers."""
_WITH_SELECTS = 0.5
"""The same for a convolution's padding, once a masked load no longer gives the zeros."""
_WITHOUT_VECTORS = 1.0
"""The same if each element needs a load of its own."""


def patch_reads(op: Op, gpu: Gpu) -> int | None:
    """How many elements of its image a convolution evaluates, if its default is to use patches."""
    product, config = _with_default(op, gpu)
    if (patch := patch_of(product, config)) is None:
        return None
    return tile_count(product, config) * patch.count * patch.cells * patch.loads_in_a_cell


def _with_default(op: Op, gpu: Gpu) -> tuple[MatmulShape, GemmConfig]:
    """The product as it will be once layouts are assigned, and its config."""
    assert op.definition.product is not None
    product = op.definition.product(op).typical
    if product.window and wants_channels_last(op, is_weight(op.inputs[1])):
        product = replace(product, window=replace(product.window, is_channels_last=True))
    return product, gemm_config(product, architecture(gpu.arch), may_split=True)


@dataclass(frozen=True)
class Feed:
    """How a value reaches a product's main loop, through the ops that have been fused so far."""

    product: Op
    gpu: Gpu
    stride: int | None
    """How far apart a vector's elements are in the order of the value's axes, if that is known."""
    is_plain: bool = True

    @staticmethod
    def of(op: Op, gpu: Gpu) -> "Feed | None":
        """None if the product has no vectors of floats to lose."""
        assert op.definition.product is not None
        product, x = op.definition.product(op).typical, op.types[0]
        if not x.dtype.is_float or is_matrix_vector(product) or not is_aligned(product):
            return None
        if Trait.CONVOLUTION not in op.traits:
            return Feed(op, gpu, None if x.symbols or op.attributes.get("transA") else 1)
        if not wants_channels_last(op, is_weight(op.inputs[1])):
            return None
        return Feed(op, gpu, None if x.symbols else math.prod(x.shape[2:]))

    def through(self, node: FusionNode) -> tuple[float, list["Feed | None"]]:
        """The seconds that fusing the op loses, and the feed of each of its inputs."""
        op = view_of(node)
        if node.is_reshape or op.result.size == 0:
            return 0, [self] * len(node.inputs)
        strides: dict[int, int | None] = {}
        is_plain, parts = False, self._parts_in_a_slice(node)
        if op.kind is Kind.VIEW:
            strides, is_plain = self._through_view(op)
        elif op.kind is Kind.POINTWISE and self.stride is not None:
            strides = {n: self.stride for n, x in enumerate(op.types) if x.size == op.result.size}
        pairs = ((x, strides[n]) for n, x in enumerate(node.inputs) if n in strides)
        if not all(self._has_vectors(*pair) for pair in pairs):
            return _WITHOUT_VECTORS * self._seconds, [None] * len(node.inputs)
        is_plain &= parts == 1
        loss = 0 if is_plain else self.plain_seconds
        if parts > 1:
            loss *= (parts - 1) * self._share_loaded
        onward = replace(self, is_plain=is_plain and self.is_plain)
        return loss, [replace(onward, stride=strides.get(n)) for n in range(len(node.inputs))]

    @property
    def plain_seconds(self) -> float:
        """What the first op that does more than load will lose."""
        has_copies = architecture(self.gpu.arch).copy_bytes == VECTOR_BYTES
        share = _WITHOUT_COPIES * has_copies + _WITH_SELECTS * self._has_window
        return share * self._seconds if self.is_plain and share else 0

    @property
    def _has_window(self) -> bool:
        return math.prod(self.product.attributes.get("kernel_shape", ())) > 1

    @property
    def _share_loaded(self) -> float:
        """A patch is loaded once for all of its taps, and so chooses among parts less often."""
        product, config = _with_default(self.product, self.gpu)
        by_tap = tile_count(product, config) * config.m * product.k
        return (patch_reads(self.product, self.gpu) or by_tap) / by_tap

    @property
    def _seconds(self) -> float:
        product, config = _with_default(self.product, self.gpu)
        return modelled_seconds(product, config, self.gpu) - cost.launch_seconds(self.gpu)

    def _through_view(self, op: Op) -> tuple[dict[int, int | None], bool]:
        """Run the view's rule on one vector. An input's stride is None if the vector breaks up."""
        width, size = VECTOR_BYTES // self.product.types[0].dtype.bytes, op.result.size
        stride = None if op.is_symbolic else self.stride
        stride = stride if stride and size % (stride * width) == 0 else None
        lane = lanes.lane_variable(width if stride else 1)
        step = stride or 1
        outer, inner = Var("outer", size // (step * lane.extent)), Var("inner", step)
        offset = (outer.index * lane.extent + lane.index) * step + inner.index

        def load(read: Read) -> Term:
            return Load(op.types[read.input].dtype, read.input, read.position.offset, read.mask)

        site = Site(Position.flat(op.result.shape, offset), 0, (), count())
        term = answered(op.definition.element(op, site), load)
        loads = [x for x in terms_under([term]) if isinstance(x, Load) and lane in x.variables]
        strides = {x.argument: _stride_of(x, lane) for x in loads} if stride else {}
        lanes_agree = not any(lanes.split_mask(x.mask, lane)[1] for x in loads)
        return strides, lanes_agree and bool(parts_of(term))

    def _parts_in_a_slice(self, node: FusionNode) -> int:
        """How many buffers a wave turns to for one slice of K. Only a concat has several."""
        op = view_of(node)
        if op.name != "tensor.concat":
            return 1
        parts = groupby(zip(node.inputs, op.types), key=lambda part: _sliced(part[0]))
        widths = [sum(x.shape[op["dim"]] for _, x in slices) for _, slices in parts]
        # Two equal parts differ only in their pointer, which some targets choose lane by lane.
        is_select = widths == widths[:1] * 2 and not architecture(self.gpu.arch).has_buffer_loads
        product, config = _with_default(self.product, self.gpu)
        depth = patch.channels if (patch := patch_of(product, config)) else config.k
        inner = widths if self._has_window and not patch else widths[:-1]
        is_whole = len(widths) == 1 or all(width % depth == 0 for width in inner)
        return 1 if is_select or is_whole else len(widths)

    def _has_vectors(self, value: FusionValue, stride: int | None) -> bool:
        """Whether the buffer behind `value` could be laid out for this stride."""
        while value.producer is not None and value.producer.is_reshape:
            value = value.producer.inputs[0]
        shape = mlir.type_of(value.handle).shape
        if stride is None or symbols_in(*shape):
            return stride is not None
        if value.producer is None and self._has_window:
            return stride == 1
        return stride in (math.prod(shape[axis:]) for axis in range(len(shape) + 1))


def _sliced(value: FusionValue) -> FusionValue:
    """Slices of one tensor, such as those of a roll, join into one load."""
    node = value.producer
    return node.inputs[0] if node and node.op and node.name == "hip.slice" else value


def _stride_of(load: Load, lane: Var) -> int | None:
    is_gathered = any(lane in index.variables for index in load.operands)
    return None if is_gathered else load.offset.stride(lane)
