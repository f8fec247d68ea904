"""The ops of one kernel, and what kind of kernel they make."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, state, table
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import OpGraph, OpNode
from rocfuse.dialects.ops.caches import STORE, cache_type
from rocfuse.elements.spaces import MatmulShape, Rows
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import KernelKind
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import possibly

LONGEST_SERIAL_ROW = 8
"""One thread reduces a row this short by itself, inside whatever kernel the op is in."""


class Member(OpNode):
    """An op in a kernel, which always has a view."""

    op: Op

    def __init__(self, operation: ir.Operation, op: Op) -> None:
        super().__init__(operation)
        self.op = op

    @property
    def check(self) -> int | None:
        """The word in which the op records bad data, if it does."""
        if (
            self.op.definition.demand is None
            or dispatch.FAULT_WORD not in self.operation.attributes
        ):
            return None
        number = self.operation.attributes[dispatch.FAULT_WORD]
        if not isinstance(number, ir.IntegerAttr) or number.value < 0:
            raise Error(f"'{self.op.name}' op needs a word's number for '{dispatch.FAULT_WORD}'")
        return int(number.value) if self.op.demand else None


def shared_rows(op: Op) -> Rows | None:
    """The rows of a reduction that threads work on together."""
    rows = op.definition.rows(op) if op.definition.rows else None
    is_long = rows and possibly(rows.count != 0) and possibly(rows.length > LONGEST_SERIAL_ROW)
    return rows if is_long else None


def is_one_row(op: Op) -> bool:
    """Whether it multiplies all of its first input, as one row, by a matrix of floats."""
    if op.name not in ("hip.matmul", "hip.gemm", "hip.conv") or op.is_symbolic:
        return False
    assert op.definition.product is not None
    product = op.definition.product(op)
    is_whole = product.k == op.types[0].size > 0 and not any(op.attributes.get("pads", ()))
    is_pixel = op.name != "hip.conv" or product.k == op.types[0].shape[1]
    return product.dtype.is_float and product.batch == product.m == 1 and is_whole and is_pixel


@dataclass(frozen=True, eq=False)
class KernelGraph:
    members: Sequence[Member]
    """The ops, each after those that it uses."""
    arguments: Sequence[ir.Value]
    results: Sequence[ir.Value]
    lengths: Mapping[str, int] = field(default_factory=dict)
    """The symbols that it loads, with the numbers of their arguments. No launch depends on them."""

    @staticmethod
    def of(function: ir.Operation) -> KernelGraph:
        """The ops that a kernel function's results need. Destinations are not among them."""
        if len(function.regions[0].blocks) != 1:
            raise mlir.error_at(function.location, "a kernel must have exactly one block")
        block = mlir.body_of(function)
        results = list(block.operations[len(block.operations) - 1].operands)
        found: dict[OpNode, Member] = {}
        sources = OpGraph(block).sources

        def producers(node: OpNode) -> list[OpNode]:
            if node.is_constant or node.is_empty:
                return []
            found[node] = Member(node.operation, table.view(node.operation))
            return sources(found[node].op.data_inputs())

        members = [found[node] for node in bottom_up(sources(results), producers) if node in found]
        graph = KernelGraph(members, list(block.arguments), results, state.lengths_in(function))
        for tensor in (*graph.argument_types, *graph.result_types):
            if not tensor.is_static:
                raise mlir.error_at(function.location, f"a kernel cannot take or give {tensor}")
        return graph

    @cached_property
    def argument_types(self) -> list[TensorType]:
        return [mlir.type_of(value) for value in self.arguments]

    @cached_property
    def result_types(self) -> list[TensorType]:
        return [mlir.type_of(value) for value in self.results]

    @cached_property
    def buffer_types(self) -> list[TensorType]:
        """What each result is written into. That of a `rocfuse.store` is a whole cache."""
        caches = {x.results[0]: cache_type(x.op) for x in self.members if x.op.name == STORE}
        return [caches.get(x, tensor) for x, tensor in zip(self.results, self.result_types)]

    @cached_property
    def contractions(self) -> list[Member]:
        return [member for member in self.members if member.op.kind is Kind.CONTRACTION]

    @cached_property
    def contraction(self) -> Member | None:
        """The one that the kernel is built around. Another may give it its one row."""
        found = self.contractions
        is_chain = len(found) == 2 and all(is_one_row(member.op) for member in found)
        if len(found) > 1 and not is_chain:
            raise Error(f"a kernel can hold one contraction, but this one has {len(found)}")
        return found[-1] if found else None

    @cached_property
    def recurrence(self) -> Member | None:
        """The recurrent op, if any. One with no steps does not count, as its results are zeros."""
        recurrent = (member for member in self.members if member.op.kind is Kind.RECURRENCE)
        found = [member for member in recurrent if possibly(member.op.types[0].size != 0)]
        if found and (len(found) > 1 or self.contraction or self.reductions):
            raise Error("a recurrent op can share its kernel only with pointwise ops and views")
        return found[0] if found else None

    @cached_property
    def ordered(self) -> Member | None:
        """The scan, sort or suppression, if there is one and it has elements."""
        ordered = (member for member in self.members if member.op.kind is Kind.ORDERED)
        found = [member for member in ordered if possibly(member.op.result.size != 0)]
        if found and (len(found) > 1 or self.contraction or self.reductions or self.recurrence):
            name = found[0].op.name
            raise Error(f"'{name}' can share its kernel only with pointwise ops and views")
        return found[0] if found else None

    @cached_property
    def product(self) -> MatmulShape | None:
        if self.contraction is None or self.contraction.op.definition.product is None:
            return None
        return self.contraction.op.definition.product(self.contraction.op)

    @cached_property
    def reductions(self) -> dict[Member, Rows]:
        return {m: rows for m in self.members if (rows := shared_rows(m.op)) is not None}

    @property
    def checks(self) -> tuple[Hashable, ...]:
        """The data checks that it records. Kernels that differ only in these share their tuning."""
        marked = ((n, x) for n, x in enumerate(self.members) if x.check is not None)
        return tuple((n, x.check, x.op.demand) for n, x in marked)

    def signature(self) -> Hashable:
        """Equal for kernels that compute the same, whatever their names and locations."""
        numbers: dict[ir.Value | None, int] = {None: -1}
        numbers.update((value, number) for number, value in enumerate(self.arguments))

        def identify(value: ir.Value) -> Hashable:
            if value in numbers:
                return numbers[value]
            if (source := mlir.defining_op(value)) and source.name == constants.EXTENTS:
                return str(source.attributes["values"])
            constant = constants.constant_op(value)
            is_inline = constant is not None and "value" in constant.attributes
            return str(value.owner.attributes["value"] if is_inline else value.type)

        ops = []
        for member in self.members:
            op = member.op
            attributes = repr(op.identifying_attributes)
            ops.append((op.name, attributes, *op.result_types, *map(identify, op.inputs)))
            numbers.update({value: len(numbers) + n for n, value in enumerate(member.results)})
        results = tuple(map(identify, self.results))
        return (tuple(self.argument_types), tuple(ops), results, *self.lengths.items())

    @property
    def kind(self) -> KernelKind:
        if self.ordered:
            return "ordered"
        if self.recurrence:
            return "recurrence"
        if self.product and self.product.scores:
            return "attention"
        if self.contraction:
            return "contraction"
        reduces = any(member.op.kind is Kind.REDUCTION for member in self.members)
        return "reduction" if reduces else "elementwise"
