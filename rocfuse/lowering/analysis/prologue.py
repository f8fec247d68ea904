"""The work in front of a product of one row: a norm, or a small product as in a squeeze-excite.

Every workgroup of the product needs the whole row, which is little work beside a launch. So each
computes the row for itself.
"""

from rocfuse.dialects.definition import Kind, Op
from rocfuse.elements.terms import Fold
from rocfuse.lowering.analysis.formulas import product_formulas, row_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member, is_one_row
from rocfuse.lowering.analysis.pairs import is_projection
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up

_MOST_ROW_BYTES = 32 * 1024
"""The row waits in LDS, and should leave room for a second workgroup."""
_MOST_SUMS = 256
"""The most that a product in a prologue may have, since its tiles are unrolled."""


def takes_prologue(op: Op) -> bool:
    if not (is_projection(op) or is_one_row(op)) or op.perf_config is not None:
        return False
    assert op.definition.product is not None
    return op.definition.product(op).m == 1 and op.types[0].bytes <= _MOST_ROW_BYTES


def prologue_of(graph: KernelGraph) -> KernelGraph | None:
    """The ops that give the product its row, if the kernel's other anchors serve only that."""
    anchor, earlier = graph.contraction, [*graph.reductions, *graph.contractions[:-1]]
    if anchor is None or not earlier or not takes_prologue(anchor.op):
        return None
    row, producers = anchor.op.inputs[0], {x: m for m in graph.members for x in m.results}

    def sources(value: ir.Value) -> list[ir.Value]:
        if (member := producers.get(value)) is None:
            return []
        return member.op.data_inputs()[member is anchor :]

    def members_under(*values: ir.Value) -> set[Member]:
        return {producers[x] for x in bottom_up(values, sources) if x in producers}

    if not members_under(*graph.results).isdisjoint(earlier):
        return None
    own = members_under(row)
    if any(member.op.kind is Kind.WINDOW or member.op.demand for member in own):
        return None  # a window could be taken for a row, and bad data would be met many times
    prologue = KernelGraph([x for x in graph.members if x in own], graph.arguments, [row])
    try:
        is_shared = _is_one_product(prologue) if prologue.contraction else _is_one_norm(prologue)
    except Error:
        return None
    return prologue if is_shared else None


def _is_one_norm(prologue: KernelGraph) -> bool:
    shapes = {(rows.count, rows.length) for rows in prologue.reductions.values()}
    formulas, shared = row_formulas(prologue)
    folds = (term for term in formulas.terms if isinstance(term, Fold))
    return shapes == {(1, prologue.result_types[0].size)} and all(x in shared for x in folds)


def _is_one_product(prologue: KernelGraph) -> bool:
    """Whether each element of the row is one sum, with an epilogue that keeps it in its place."""
    assert prologue.contraction is not None
    op, (formulas, _) = prologue.contraction.op, product_formulas(prologue)
    is_plain = not prologue.reductions and not formulas.partner and op.perf_config is None
    is_in_place = [x.domain for x in formulas.stores] == [formulas.space]
    return (
        is_plain and is_in_place and op.result.size == prologue.result_types[0].size <= _MOST_SUMS
    )
