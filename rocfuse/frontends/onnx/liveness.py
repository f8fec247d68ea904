"""Which nodes of a graph or a function its outputs need, and an order in which they can run."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import onnx

from rocfuse.frontends.onnx.initializers import name_of, stored_in
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up

Body = onnx.GraphProto | onnx.FunctionProto


@dataclass(frozen=True)
class Needs:
    nodes: list[onnx.NodeProto]
    """The body's order, but each node follows those it reads: edited models are often unsorted."""
    names: set[str]
    """The values that are read, by those nodes or as outputs."""
    captured: set[str]
    """The needed names that come from an enclosing graph."""


def needs(body: Body, wanted: Iterable[int]) -> Needs:
    """What the outputs with the numbers `wanted` depend on."""
    nodes, outputs, chosen = list(body.node), names_of(body.output), set(wanted)
    names = {name for number, name in enumerate(outputs) if number in chosen}
    given = set(names_of(body.input))
    if isinstance(body, onnx.GraphProto):
        given.update(map(name_of, stored_in(body)))
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise Error(f"the model defines '{name}' twice")
            producers[name] = number

    @cache
    def sources(number: int) -> list[int]:
        names.update(read := reads_of(nodes[number]))
        return sorted(producers[name] for name in read & producers.keys())

    live = sorted(bottom_up([producers[name] for name in names & producers.keys()], sources))
    ordered = [nodes[number] for number in bottom_up(live, sources)]
    return Needs(ordered, names, names - given - producers.keys())


def with_carried(
    body: onnx.GraphProto, wanted: Collection[int], feeds: Mapping[int, int]
) -> set[int]:
    """`wanted`, and the outputs that a later trip needs. `feeds` says which input each becomes."""
    found, inputs = set(wanted), dict(enumerate(names_of(body.input)))
    while True:
        read = needs(body, found).names
        more = {output for output, number in feeds.items() if inputs.get(number) in read} - found
        if not more:
            return found
        found |= more


def names_of(values: Iterable[str | onnx.ValueInfoProto]) -> list[str]:
    return [x.name if isinstance(x, onnx.ValueInfoProto) else x for x in values]


def label_of(node: onnx.NodeProto) -> str:
    """What messages call it. Many nodes have no name."""
    return str(node.name or ":".join([node.op_type, *node.output[:1]]))


def reads_of(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs capture."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return set(node.input).union(*(needs(g, range(len(g.output))).captured for g in graphs))
