"""A reduction in front of a product of one row, such as the norm ahead of a projection.

Every workgroup of the product needs the whole row, which is little beside its weights. So each
computes the row for itself, and that saves a launch.
"""

from rocfuse.dialects.definition import Kind, Op
from rocfuse.elements.terms import Fold
from rocfuse.lowering.analysis.formulas import row_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.lowering.analysis.pairs import is_projection
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up

_MOST_ROW_BYTES = 32 * 1024
"""The row waits in LDS, and should leave room for a second workgroup."""


def takes_prologue(op: Op) -> bool:
    if not is_projection(op) or op.perf_config is not None:
        return False
    assert op.definition.product is not None
    return op.definition.product(op).m == 1 and op.types[0].bytes <= _MOST_ROW_BYTES


def prologue_of(graph: KernelGraph) -> KernelGraph | None:
    """The ops that give the product its row, if all the kernel's reductions serve only that."""
    anchor = graph.contraction
    if anchor is None or not graph.reductions or not takes_prologue(anchor.op):
        return None
    row, producers = anchor.op.inputs[0], {x: m for m in graph.members for x in m.results}

    def sources(value: ir.Value) -> list[ir.Value]:
        if (member := producers.get(value)) is None:
            return []
        return member.op.data_inputs()[member is anchor :]

    def members_under(*values: ir.Value) -> set[Member]:
        return {producers[x] for x in bottom_up(values, sources) if x in producers}

    shapes = {(rows.count, rows.length) for rows in graph.reductions.values()}
    others = members_under(*graph.results)
    if shapes != {(1, anchor.op.types[0].size)} or not others.isdisjoint(graph.reductions):
        return None
    own = members_under(row)
    if any(member.op.kind is Kind.WINDOW or member.op.demand for member in own):
        return None  # a window could be taken for a row, and bad data would be met many times
    prologue = KernelGraph([x for x in graph.members if x in own], graph.arguments, [row])
    try:
        formulas, shared = row_formulas(prologue)
    except Error:
        return None
    is_shared = all(term in shared for term in formulas.terms if isinstance(term, Fold))
    return prologue if is_shared else None
