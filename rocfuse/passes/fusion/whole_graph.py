"""One graph of a function together with its branches and loop bodies, for reports and plans."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rocfuse.explain.records import Operand, SourceGraph, SourceOp

Calls = Mapping[str, Sequence[tuple[str, int]]]
"""For each op that has bodies, by its id: each one's name and its number of operands."""


def whole_fingerprint(fingerprints: Sequence[str]) -> str:
    if len(fingerprints) == 1:
        return fingerprints[0]
    return hashlib.sha256(repr(sorted(fingerprints)).encode()).hexdigest()[:32]


def whole_graph(graphs: Mapping[str, SourceGraph], calls: Calls) -> SourceGraph:
    """A body's ops read its caller's operands, and the op that calls it reads their results."""
    called = {name for bodies in calls.values() for name, _ in bodies}
    [entry] = [graph for name, graph in graphs.items() if name not in called]

    def expanded(ops: Sequence[SourceOp]) -> Iterator[SourceOp]:
        for op in ops:
            operands, results = op.inputs, list[Operand]()
            for name, count in calls.get(op.id, ()):
                passed = {f"input:{n}": x.source for n, x in enumerate(operands[:count])}
                body, operands = graphs[name], operands[count:]
                yield from expanded([replace(x, inputs=_given(x.inputs, passed)) for x in body.ops])
                results += _given(body.outputs, passed)
            yield replace(op, inputs=tuple(results)) if op.id in calls else op

    return replace(
        entry,
        fingerprint=whole_fingerprint([graph.fingerprint for graph in graphs.values()]),
        ops=tuple(expanded(entry.ops)),
        groups=tuple(group for graph in graphs.values() for group in graph.groups),
    )


def _given(operands: Sequence[Operand], passed: Mapping[str, str | None]) -> tuple[Operand, ...]:
    return tuple(replace(x, source=passed.get(x.source or "", x.source)) for x in operands)
