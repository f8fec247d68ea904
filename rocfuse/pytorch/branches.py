"""`torch.cond`: the host reads the condition, and runs one of two compiled graphs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from rocfuse.pytorch.describe import stored


class Branch(Protocol):
    def for_call(self, arguments: Sequence[Any]) -> Callable[..., Any]: ...


def is_choice(node: fx.Node) -> bool:
    return getattr(node.target, "__module__", None) == __name__


def compile_branches(
    graph: fx.Graph, compiled: Callable[[fx.GraphModule], Branch], *, both: bool
) -> None:
    """With `both`, a branch is compiled even if it is not taken."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        condition, *bodies, operands = node.args
        node.target = _choice([compiled(stored(body)) for body in bodies], both)
        node.args = condition, *operands
        for body in dict.fromkeys(bodies):
            if not body.users:
                graph.erase_node(body)


def _choice(branches: Sequence[Branch], both: bool) -> Callable[..., Any]:
    def cond(condition: torch.Tensor | bool, *operands: Any) -> Any:
        for branch in branches if both else ():
            branch.for_call(operands)
        holds = getattr(condition, "is_meta", False) or bool(condition)
        return branches[0 if holds else 1].for_call(operands)(*operands)

    return cond
