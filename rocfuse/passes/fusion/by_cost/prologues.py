"""Step four: a reduction of one row moves into the products of one row that read it."""

from collections import defaultdict

from rocfuse.lowering.analysis.kernel_graph import shared_rows
from rocfuse.lowering.analysis.prologue import prologue_of, takes_prologue
from rocfuse.passes.fusion.by_cost.state import Draft, State, graph_of, view_of
from rocfuse.passes.fusion.graph import FusionValue


def recompute_rows(state: State) -> None:
    readers: dict[FusionValue, dict[Draft, None]] = defaultdict(dict)
    for draft in state.drafts:
        for value in draft.arguments:
            readers[value][draft] = None
    for row in state.drafts:
        rows = row.core and shared_rows(view_of(row.core))
        if not (rows and rows.count == 1 and row.stored.isdisjoint(state.deadline)):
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


def _can_take(product: Draft, row: Draft) -> bool:
    if product.core is None or not takes_prologue(view_of(product.core)):
        return False
    if any(shared_rows(view_of(node)) for node in product.members):
        return False  # another reduction may have another config
    if product.lacks_room(len(row.arguments - product.arguments), 0):
        return False
    return prologue_of(graph_of(row.members | product.members, product.stored)) is not None


def _take(state: State, product: Draft, row: Draft) -> None:
    product.arguments = (product.arguments - row.stored) | row.arguments
    product.members.update(row.members)
    product.code += row.code
    for node in row.members:
        state.homes[node][product] = None
