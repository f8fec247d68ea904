"""Step four: a little work that gives one row moves into the products of one row that read it."""

from rocfuse.dialects.definition import Kind, Op
from rocfuse.lowering.analysis.kernel_graph import is_one_row, shared_rows
from rocfuse.lowering.analysis.prologue import prologue_of, takes_prologue
from rocfuse.lowering.families.gemm.routing import is_matrix_vector
from rocfuse.passes.fusion.by_cost.state import Draft, State, graph_of, view_of
from rocfuse.passes.fusion.graph import FusionNode
from rocfuse.targets import cost


def recompute_rows(state: State) -> None:
    readers = state.readers()
    for row in state.drafts:
        if not (_is_little(state, row) and row.stored.isdisjoint(state.deadline)):
            continue
        products = {draft: None for value in row.stored for draft in readers[value]}
        if products and all(_can_take(product, row) for product in products):
            for product in products:
                _take(state, product, row)
            for value in row.arguments:
                del readers[value][row]
                readers[value].update(products)
            for node in row.members:
                del state.homes[node][row]
                if state.provider.get(node) is row:
                    del state.provider[node]
            row.members.clear()
    state.drafts = [draft for draft in state.drafts if draft.members]


def _is_little(state: State, row: Draft) -> bool:
    """Whether it reduces one row, or squeezes one by weights that a lone workgroup soon reads."""
    if row.core is None or row.given_configs:
        return False
    op, gpu = view_of(row.core), state.gpu
    if rows := shared_rows(op):
        return rows.count == 1
    if not is_one_row(op) or 2 * op.result.size > op.types[0].size or not _is_by_rows(op):
        return False
    if sum(map(_is_anchor, row.members)) > 1:
        return False
    reading = cost.memory_seconds(op.types[1].bytes * gpu.compute_units, gpu, working_set=0)
    return reading < cost.launch_seconds(gpu)


def _is_anchor(node: FusionNode) -> bool:
    return view_of(node).kind is Kind.CONTRACTION or shared_rows(view_of(node)) is not None


def _is_by_rows(op: Op) -> bool:
    assert op.definition.product is not None
    return is_matrix_vector(op.definition.product(op))


def _can_take(product: Draft, row: Draft) -> bool:
    if product.core is None or product.given_configs or not takes_prologue(view_of(product.core)):
        return False
    if any(_is_anchor(node) for node in product.members if node is not product.core):
        return False  # another reduction may have another config
    assert row.core is not None
    op, source = view_of(product.core), view_of(row.core)
    is_widening = is_one_row(op) and op.result.size >= 2 * op.types[0].size and _is_by_rows(op)
    if source.kind is Kind.CONTRACTION and not is_widening:
        return False
    if product.lacks_room(len(row.arguments - product.arguments), 0):
        return False
    return prologue_of(graph_of(row.members | product.members, product.stored)) is not None


def _take(state: State, product: Draft, row: Draft) -> None:
    product.arguments = (product.arguments - row.stored) | row.arguments
    product.members.update(row.members)
    product.code += row.code
    for node in row.members:
        state.homes[node][product] = None
