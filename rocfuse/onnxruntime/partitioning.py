"""Dividing a graph into the fewest parts that run in turn, each all compiled or all on the CPU."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from rocfuse.onnxruntime.graph import Graph
from rocfuse.runtime.program import Program

# A model of a desktop CPU and its bus. It only has to tell a stray op from real work.
_NODE_SECONDS, _COPY_SECONDS = 2e-6, 5e-6
_BYTES_PER_SECOND, _FLOPS = 10e9, 50e9


@dataclass(frozen=True)
class Part:
    nodes: tuple[int, ...]
    is_compiled: bool


def partition(graph: Graph, refused: Container[int]) -> list[Part]:
    """The two kinds take turns, and either may go first. A tie goes to fewer compiled parts."""
    choices = (_earliest_parts(graph, refused, first) for first in (0, 1))
    return min(choices, key=len) or [Part((), is_compiled=True)]


def _earliest_parts(graph: Graph, refused: Container[int], first: int) -> list[Part]:
    """Each node joins the first part of its kind that follows its sources, so parts are convex.

    The parts at odd places are compiled, and no node comes before the place `first`.
    """
    places: dict[int, int] = {}
    members = defaultdict(list)
    for number in (n for n in range(len(graph.nodes)) if n not in graph.constants):
        earliest = max((places.get(n, first) for n in graph.sources(number)), default=first)
        places[number] = earliest + (earliest % 2 != (number not in refused))
        members[places[number]].append(number)
    return [Part(tuple(members[place]), place % 2 == 1) for place in sorted(members)]


def joined(parts: Iterable[Part]) -> list[Part]:
    """Neighbours of one kind as one part."""
    return [
        Part(tuple(sorted(n for part in run for n in part.nodes)), is_compiled)
        for is_compiled, run in groupby(parts, lambda part: part.is_compiled)
    ]


def outputs_of(graph: Graph, parts: Sequence[Part]) -> list[list[str]]:
    """What each part must give. The last also gives the outputs that are inputs or constants."""
    home = {number: place for place, part in enumerate(parts) for number in part.nodes}
    outputs: list[dict[str, None]] = [{} for _ in parts]
    for number, place in home.items():
        for name in graph.reads[number]:
            if (source := home.get(graph.producer.get(name, -1), place)) != place:
                outputs[source][name] = None
    for name in graph.outputs:
        outputs[home.get(graph.producer.get(name, -1), -1)][name] = None
    return list(map(list, outputs))


def pays_for_its_copies(program: Program, nodes: int) -> bool:
    """Whether a CPU would take longer over its nodes, at typical shapes, than the copies do."""
    report = program.report()
    moved = [x["bytes"] for x in report["buffers"].values() if x["role"] in ("input", "output")]
    copies = len(moved) * _COPY_SECONDS + sum(moved) / _BYTES_PER_SECOND
    # A CPU fuses little, so each node makes a pass over a tensor of about the same size.
    passes = nodes * (_NODE_SECONDS + max(moved, default=0) / _BYTES_PER_SECOND)
    weights = report["weight_bytes"] / _BYTES_PER_SECOND
    products = math.fsum(launch["matrix_flops"] for launch in report["launches"]) / _FLOPS
    return bool(passes + weights + products > copies)
