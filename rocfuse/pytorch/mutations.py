"""The inputs that a graph updates, such as a static cache, and which piece may write into each.

AOTAutograd returns an updated input's new value, and copies that back. If the value is the input
itself, there is nothing to copy.
"""

from collections.abc import Mapping, Sequence

from torch import fx
from torch._guards import TracingContext

from rocfuse.frontends.aten import strides
from rocfuse.pytorch.describe import example, is_item, is_view
from rocfuse.pytorch.partition import Piece
from rocfuse.support.traversal import bottom_up


def updated_arguments(graph: fx.Graph) -> dict[int, int]:
    """For each result of the graph being traced that is an argument's new value, its number."""
    context = TracingContext.try_get()
    if context is None or (facts := context.fw_metadata) is None:
        return {}
    # Effect tokens and tensor subclasses would shift the numbers.
    is_plain = all(type(x).__name__ == "PlainTensorMeta" for x in facts.subclass_inp_meta)
    if not is_plain or len(graph.find_nodes(op="placeholder")) != len(facts.input_info):
        return {}
    updated = enumerate(facts.mutated_inp_runtime_indices)
    return {result: n for result, n in updated if not facts.input_info[n].mutates_metadata}


def new_values(
    graph: fx.Graph, arguments: Sequence[fx.Node], updated: Mapping[int, int]
) -> dict[fx.Node, fx.Node]:
    """The argument that each of those results goes into."""
    results = graph.output_node().args[0]
    return {results[result]: arguments[n] for result, n in updated.items()}  # type: ignore[index, misc]


def in_place(piece: Piece, new: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
    """The piece's outputs that it may write into their inputs, since nothing else reads those."""
    inside = set(piece.members)
    pairs = ((x, new[x]) for x in piece.outputs if x in new and new[x] in piece.inputs)
    return {x: old for x, old in pairs if _is_contiguous(old) and inside >= _readers(old)}


def _is_contiguous(node: fx.Node) -> bool:
    shape, steps = example(node).shape, example(node).stride()
    dense = strides.dense(shape, range(len(shape)))
    return strides.significant(shape, steps) == strides.significant(shape, dense)


def _readers(node: fx.Node) -> set[fx.Node]:
    def views(x: fx.Node) -> list[fx.Node]:
        return [user for user in x.users if is_view(user) or is_item(user)]

    aliases = set(bottom_up([node], views))
    return {user for x in aliases for user in x.users} - aliases
