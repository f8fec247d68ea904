"""`If`: one branch if the condition is known, a select if that is cheap, and else a real branch."""

from collections.abc import Sequence
from functools import cache, partial

from rocfuse.dialects import control
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.node import Calls, Node, Outline, Rules, SubgraphCall, Value, as_tensor
from rocfuse.frontends.vocabulary.functions import ControlOp, Function, live_tensors
from rocfuse.frontends.vocabulary.operations import reshape, where
from rocfuse.frontends.vocabulary.tensors import Tensor, TensorOp, placeholder
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import typical

_BRANCHES = ("then_branch", "else_branch")
_CHEAP_KINDS = (Kind.POINTWISE, Kind.VIEW, Kind.SOURCE, Kind.REDUCTION)
_MOST_CHEAP_OPS, _MOST_CHEAP_ELEMENTS = 64, 2**22
"""A branch within both costs less to compute in vain than a wait for its condition does."""


def _if(node: Node) -> Calls:
    require(node.x.size == 1, "needs one value for 'cond'")
    condition = node.initializers.folded(node.x)
    if condition.known is not None:
        outputs: list[Value] = yield SubgraphCall(node[_BRANCHES[not condition.known.item()]], ())
        return outputs
    branches = []
    for name in _BRANCHES:
        require(len(node[name].output) > max(node.wanted), "has a branch with too few outputs")
        branches.append((yield Outline(node[name], node.wanted, partial(_branch, name))))
    if None in branches:
        return None
    then, otherwise = branches
    types = [[x.type for x in branch.results] for branch in branches]
    if types[0] == types[1] and _is_cheap(then) and _is_cheap(otherwise):
        # No kernel can trap, and what a select discards is not checked.
        pairs = zip(node.scope.inline(then), node.scope.inline(otherwise))
        results = [where(reshape(condition, ()), a, b) for a, b in pairs]
    else:
        taken = node.read_back(condition, "the condition", most=1)
        results = _results(node, branches)
        node.scope.record(
            [ControlOp(control.IF, branches, results, {"condition": taken})], node.label
        )
    found = dict(zip(node.wanted, results))
    return [found.get(n) or placeholder() for n in range(len(node.output_names))]


def _branch(name: str, node: Node) -> Calls:
    outputs = yield SubgraphCall(node[name], ())
    return [as_tensor(outputs[number]) for number in node.wanted]


def _is_cheap(branch: Function) -> bool:
    if branch.assumes or not all(isinstance(x, Tensor) for x in branch.origins):
        return False
    made = [x for x in live_tensors(branch.results, {}) if x.step is not None]
    touched = (y for x in made for y in (x, *x.operands) if y.weights is None)
    return (
        len(made) <= _MOST_CHEAP_OPS
        and all(x.step and _is_harmless(x.step) for x in made)
        and sum(typical(x.size) for x in set(touched)) <= _MOST_CHEAP_ELEMENTS
    )


def _is_harmless(step: TensorOp) -> bool:
    """Whether it is cheap, and can be spared its check when its branch is not taken."""
    return step.kind in _CHEAP_KINDS and (step.demand is None or step.demand.can_be_met)


def _results(node: Node, branches: Sequence[Function]) -> list[Tensor]:
    @cache
    def joined(*extents: int) -> int:
        """An extent that is right for both branches, or else a new symbol."""
        for found in (branch.outside(n) for branch, n in zip(branches, extents)):
            if found is not None and tuple(x.inside(found) for x in branches) == extents:
                return found
        return node.read_backs.one_of(extents, node.label)

    results = []
    for number, a, b in zip(node.wanted, *(branch.results for branch in branches)):
        kinds = f"has branches that give {a.type} and {b.type} for output {number}"
        require(a.dtype == b.dtype, kinds)
        if a.rank != b.rank:
            _refuse_open_condition(node, kinds)
        results.append(Tensor(TensorType(tuple(map(joined, a.shape, b.shape)), a.dtype)))
    return results


def _refuse_open_condition(node: Node, reason: str) -> None:
    """The error names what the condition depends on, so that the user can pin that."""
    try:
        node.constant(0)
    except Error as error:
        error.message = f"{reason}, so it {error.message}"
        raise


RULES: Rules = {"If": _if}
