"""Walking a DAG without recursion, since a chain of ops can be any length."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def bottom_up(roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Yield every node below `roots` once, each after its children."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, remaining = stack[-1]
        for node in remaining:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(children(node))))
                break
        else:
            stack.pop()
            if parent is not None:
                yield parent
