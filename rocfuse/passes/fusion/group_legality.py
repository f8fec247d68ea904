"""Whether any group of ops can be one kernel that gives the bits its ops give on their own.

The lowering is asked, on the ops where they stand, so that no second set of rules can drift
from it. What it would accept with other bits, or with each thread reducing a whole row by itself,
is refused here.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from rocfuse.dialects.definition import SEQUENTIAL_KINDS, Element, Kind, Op
from rocfuse.elements.site import Site
from rocfuse.elements.terms import Fold, Term
from rocfuse.lowering.analysis import formulas
from rocfuse.lowering.analysis.channel_rows import channel_rows_of
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member, is_one_row, shared_rows
from rocfuse.lowering.analysis.prologue import prologue_of
from rocfuse.lowering.families.gemm.routing import is_matrix_vector, is_worth_tiling
from rocfuse.lowering.families.reduction.defaults import reduction_config
from rocfuse.lowering.families.registry import default_config, schedule_for
from rocfuse.passes.fusion.graph import FusionNode
from rocfuse.passes.fusion.kernel import FusedKernel
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.targets.architectures import Architecture

MOST_ARGUMENTS = 256
"""The limit on inputs plus results. Their addresses take half of the 4 KiB that a launch passes."""
MOST_REPEATS = 4096
"""An op is computed once for each place that it is read at, which can double with every op."""

Namer = Callable[[FusionNode], str]


def require_legal(kernel: FusedKernel, target: Architecture, name: Namer) -> None:
    """Raises an Error that gives the reason, with the ops at fault called by `name`."""
    if (count := len(kernel.arguments) + len(kernel.outputs)) > MOST_ARGUMENTS:
        raise Error(f"it would have {count} arguments, and a kernel can have {MOST_ARGUMENTS}")
    views = _views(kernel)
    contractions = [node for node, op in views.items() if op.kind is Kind.CONTRACTION]
    reductions = [node for node, op in views.items() if shared_rows(op)]
    if sequential := [node for node, op in views.items() if op.kind in SEQUENTIAL_KINDS]:
        for other in (*sequential[1:], *contractions, *reductions):
            first, second = name(sequential[0]), name(other)
            what = "the recurrence " if views[sequential[0]].kind is Kind.RECURRENCE else ""
            raise Error(f"{what}{first} and {second} each need a kernel of their own")
    whole = _graph(kernel, views)
    if len(contractions) > 1 and not _is_chain_of_rows(whole):
        first, second = map(name, contractions[:2])
        raise Error(f"it has two contractions, {first} and {second}, and a kernel can hold one")
    if contractions and reductions and not (prologue_of(whole) or channel_rows_of(whole)):
        raise Error(
            f"the contraction {name(contractions[0])} and the reduction {name(reductions[0])} "
            "divide their work among threads in different ways"
        )

    watcher = _Watcher(len(views) + MOST_REPEATS)
    watched = _graph(kernel, {node: watcher.watch(node, op) for node, op in views.items()})
    if reductions:
        _require_same_rows({node: views[node] for node in reductions}, target, name)
    if reductions and not contractions:
        _require_shared_folds(watched, watcher, reductions, name)
    elif watched.product and is_worth_tiling(watched.product):
        try:
            formulas.product_formulas(watched)
        except Error as error:
            rule = f"the product of {name(contractions[0])} can be used only where it is summed"
            raise Error(f"{error.message} ({rule})") from None
    elif sequential:
        schedule_for(watched, default_config(watched, target), target)
    elif reductions:
        formulas.row_formulas(watched)
    else:
        formulas.map_formulas(watched)
    schedule_for(whole, default_config(whole, target), target)


def _is_chain_of_rows(graph: KernelGraph) -> bool:
    """Whether one product gives the other its row, and each is summed as it would be alone."""
    ops = [member.op for member in graph.contractions]
    if len(ops) != 2 or not all(map(is_one_row, ops)) or not (first := prologue_of(graph)):
        return False
    return all(x.product is not None and is_matrix_vector(x.product) for x in (first, graph))


def _views(kernel: FusedKernel) -> dict[FusionNode, Op]:
    """List the ops in the order in which the lowering will find them in the outlined kernel."""
    members = set(kernel.members)

    def inside(producers: Iterable[FusionNode | None]) -> list[FusionNode]:
        return [node for node in producers if node in members]

    roots = inside(output.producer for output in kernel.outputs)
    nodes = bottom_up(roots, lambda node: inside(value.producer for value in node.inputs))
    return {node: node.op for node in nodes if node.op}


def _graph(kernel: FusedKernel, views: dict[FusionNode, Op]) -> KernelGraph:
    return KernelGraph(
        [Member(node.operation, op) for node, op in views.items()],
        [argument.handle for argument in kernel.arguments],
        [output.handle for output in kernel.outputs],
    )


def _require_same_rows(reductions: dict[FusionNode, Op], target: Architecture, name: Namer) -> None:
    (first, rows), *others = ((n, r) for n, op in reductions.items() if (r := shared_rows(op)))
    config = reduction_config(rows, target)
    for node, other in others:
        if (other.count, other.length) != (rows.count, rows.length):
            raise Error(
                f"its reductions have different rows: {name(first)} has {rows.count} of "
                f"{rows.length} elements, and {name(node)} has {other.count} of {other.length}"
            )
        if (own := reduction_config(other, target)) != config:
            raise Error(
                f"its reductions have different configs, and a config fixes the bits: "
                f"{name(first)} has '{config}', and {name(node)} has '{own}'"
            )


class _Watcher:
    """Stands between the tracer and the ops' element rules, to see which op makes each fold."""

    def __init__(self, most_evaluations: int) -> None:
        self.makers: dict[Term, FusionNode] = {}
        self._evaluations_left = most_evaluations

    def watch(self, node: FusionNode, view: Op) -> Op:
        def element(_: Op, site: Site) -> Element:
            self._evaluations_left -= 1
            if self._evaluations_left < 0:
                raise Error("its ops would be computed at so many places that the code is too long")
            rule, given = view.definition.element(view, site), set()
            try:
                read = next(rule)
                while True:
                    given.add(term := (yield read))
                    read = rule.send(term)
            except StopIteration as finished:
                result: Term = finished.value
            for term in bottom_up([result], lambda term: () if term in given else term.operands):
                if isinstance(term, Fold):
                    self.makers.setdefault(term, node)
            return result

        return replace(view, definition=replace(view.definition, element=element))


def _require_shared_folds(
    graph: KernelGraph, watcher: _Watcher, reductions: list[FusionNode], name: Namer
) -> None:
    """Threads share the folds of the reductions, all of them and no others."""
    rule = "a row's statistics can be used only in that row"
    try:
        traced, shared = formulas.row_formulas(graph)
    except Error as error:
        raise Error(f"{error.message} ({rule})") from None
    for term in traced.terms:
        maker = watcher.makers.get(term)
        if maker in reductions and term not in shared:
            raise Error(f"it needs {name(maker)} at other places than its own ({rule})")
        if maker and maker not in reductions and term in shared:
            raise Error(f"the window of {name(maker)} would be summed in another order, as a row")
