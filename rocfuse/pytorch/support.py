"""Which nodes of a graph stay in PyTorch, and why."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from rocfuse.frontends.aten import strides
from rocfuse.frontends.aten.graph import Node, Value, key
from rocfuse.pytorch.branches import is_choice
from rocfuse.pytorch.describe import (
    describe,
    example,
    is_item,
    is_scatter,
    is_view,
    lineage,
    name_of,
    results_of,
    type_of,
)
from rocfuse.pytorch.partition import constants
from rocfuse.pytorch.sizes import Traced
from rocfuse.storage.cache import Cache, key_of
from rocfuse.support.errors import Error
from rocfuse.support.imports import require_mlir

log = logging.getLogger("rocfuse.torch")

_ON_THE_HOST = "is the host's work"


def refusals(graph: fx.Graph, device: torch.device) -> dict[fx.Node, str]:
    reasons = _unsupported(graph)
    constant = constants(graph, reasons)
    for node in _operations(graph):
        if (
            node not in reasons
            and node not in constant
            and (other := _strays(node, device, constant))
        ):
            reasons[node] = f"works on {other[0]}, not {device}"
    errands = (x for x in _operations(graph) if is_choice(x) or name_of(x) == "upload")
    return reasons | dict.fromkeys((*errands, *_python_arithmetic(graph, constant)), _ON_THE_HOST)


def report(reasons: Mapping[fx.Node, str]) -> None:
    counts = Counter(f"{_title(x)} {why}" for x, why in reasons.items() if why != _ON_THE_HOST)
    if counts:
        lines = "".join(f"\n  {count} x {line}" for line, count in counts.items())
        log.warning("rocfuse leaves these ops to PyTorch:%s", lines)


def _title(node: fx.Node) -> str:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target).removesuffix(".default") if is_operator else name_of(node)


def _operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and not is_item(node)]


def _unsupported(graph: fx.Graph) -> dict[fx.Node, str]:
    reasons: dict[fx.Node, str] = {}
    described: dict[fx.Node, Node] = {}
    reads_storage = any(name_of(node).startswith("as_strided") for node in graph.nodes)
    for node in _operations(graph):
        try:
            description = describe(node, lambda x: Value(0, type_of(example(x))))
            if reads_storage and not is_view(node):
                _require_plain_results(node)
        except Error as problem:
            reasons[node] = problem.message
            continue
        # No reshape is refused, and one device may need a copy where another does not.
        if description.operator != "reshape":
            described[node] = description
    verdicts = _verdicts({key(x): x for x in described.values()})
    reasons = {node: why for node, x in described.items() if (why := verdicts[key(x)])} | reasons
    readers = (node for node in reasons if name_of(node).startswith("as_strided"))
    copies = (x for node in readers for x in lineage(node) if is_scatter(x) and x not in reasons)
    return reasons | dict.fromkeys(copies, "copies a storage that as_strided reads")


def _python_arithmetic(graph: fx.Graph, constant: set[fx.Node]) -> list[fx.Node]:
    """The ops that touch no tensor but those in which Dynamo wraps a float: 0-d f64, on the CPU.

    They are no work for a kernel, and must be left alike whether the model is on a GPU or not.
    """

    def is_scalar(node: fx.Node) -> bool:
        return all(x.is_cpu and not x.dim() for x in _tensors(node))

    given = graph.find_nodes(op="placeholder")
    wrapped = (x for x in given if all(t.dtype == torch.float64 for t in _tensors(x)))
    on_host, found = set(filter(is_scalar, wrapped)), []
    for node in (node for node in _operations(graph) if node not in constant):
        inputs = [x for x in node.all_input_nodes if x not in constant and _tensors(x)]
        if on_host.issuperset(inputs) and is_scalar(node) and (inputs or not _tensors(node)):
            on_host.add(node)
            found.append(node)
    return found


def _tensors(node: fx.Node) -> list[Any]:
    return [x for x in results_of(node) if isinstance(x, torch.Tensor | Traced)]


def _strays(node: fx.Node, device: torch.device, constant: set[fx.Node]) -> list[torch.device]:
    """List the node's other devices. Constants and 0-d CPU tensors may come from anywhere."""
    read = (example(x) for x in node.all_input_nodes if x not in constant)
    tensors = (*(x for x in read if x.dim() or not x.is_cpu), *results_of(node))
    return [x.device for x in tensors if x is not None and x.device != device]


def _require_plain_results(node: fx.Node) -> None:
    for tensor in results_of(node):
        if tensor is not None and (
            tensor.storage_offset() or not strides.is_dense(tensor.shape, tensor.stride())
        ):
            raise Error("gives a tensor with gaps, which as_strided could read")


def _verdicts(nodes: Mapping[str, Node]) -> dict[str, str | None]:
    """Find why each node is refused, if it is. Answers are cached, since asking needs MLIR."""
    if not nodes:
        return {}
    name = key_of("aten refusals", sorted(nodes))
    with Cache() as cache:
        if (entry := cache.read(name)) is not None:
            return dict(json.loads(bytes(entry)))
        require_mlir("a graph that is not in the cache")
        from rocfuse.frontends.aten.importer import refusal

        verdicts = {text: refusal(node) for text, node in nodes.items()}
        cache.write(name, [memoryview(json.dumps(verdicts).encode())])
    return verdicts
