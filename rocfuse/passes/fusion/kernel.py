"""A group with its boundary worked out: what is passed in, and what the kernel makes itself."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.passes.fusion.graph import FusionNode, FusionValue


@dataclass(eq=False, repr=False)
class FusedKernel:
    number: int
    """The kernel's position in the plan."""
    members: Sequence[FusionNode]
    """The ops in block order. A copy has none."""
    body: set[FusionNode]
    """The members, and the constants and destinations that come along with them."""
    arguments: dict[FusionValue, None] = field(default_factory=dict)
    """The dict serves as an ordered set."""
    outputs: list[FusionValue] = field(default_factory=list)

    def take_inputs(
        self, values: Iterable[FusionValue], clones: Callable[[FusionNode], bool]
    ) -> None:
        for value in values:
            if not self._has(value):
                self._take(value, value.producer is not None and clones(value.producer))

    def take_static_inputs(self) -> None:
        for member in self.members:
            for value in member.static_inputs:
                if value.producer and _is_inline_constant(value.producer):
                    self.body.add(value.producer)

    def take_destinations(self) -> None:
        """An empty comes along, and so does one view of it or of a caller's buffer."""
        for member in self.members:
            for value in member.destinations:
                if not self._has(value) and value.producer and _can_follow(value.producer):
                    self.body.add(value.producer)
                    [value] = value.producer.inputs
                if not self._has(value):
                    self._take(value, value.producer is not None and value.producer.is_empty)

    def _has(self, value: FusionValue) -> bool:
        return value in self.arguments or value.producer in self.body

    def _take(self, value: FusionValue, with_producer: bool) -> None:
        if with_producer and value.producer:
            self.body.add(value.producer)
        else:
            self.arguments[value] = None


def _is_inline_constant(node: FusionNode) -> bool:
    if node.name == constants.EXTENTS:
        return True
    return node.is_constant and "value" in node.operation.attributes


def _can_follow(producer: FusionNode) -> bool:
    """Whether a destination's producer is a view that stays valid in a kernel.

    One of a rank-0 buffer does not, since that would arrive with rank 1.
    """
    is_view = producer.op is not None and len(producer.operands) == 1
    return is_view and mlir.type_of(producer.operands[0].handle).rank > 0
