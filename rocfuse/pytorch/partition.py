"""Cutting a graph into pieces to compile, as few as the ops that stay in PyTorch allow.

Nodes go to the earliest *stage* that their inputs allow: PyTorch runs the even stages, and each odd
one is a piece. Views and constants belong to no stage. They are repeated wherever they are needed,
so only whole tensors pass between stages, and results alias as they do in PyTorch.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from rocfuse.pytorch.describe import is_item, is_literal, is_view
from rocfuse.pytorch.sizes import is_size
from rocfuse.support.traversal import bottom_up


@dataclass(frozen=True, eq=False)
class Piece:
    inputs: list[fx.Node]
    members: list[fx.Node]
    outputs: list[fx.Node]


def has_effect(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags or node.is_impure()


def constants(graph: fx.Graph, refused: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes that depend on no argument but sizes, and on nothing that stays in PyTorch."""
    found = set[fx.Node]()
    for node in graph.nodes:
        can_compile = node.op == "call_function" and node not in refused
        is_given = is_literal(node) or is_size(node)
        if is_given or (can_compile and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def partition(graph: fx.Graph, refused: Collection[fx.Node]) -> list[fx.Node | Piece]:
    """The steps that compute the graph, in order: nodes for PyTorch, and pieces."""
    repeated = constants(graph, refused) | _views(graph, refused)
    stages = _stages(graph, refused, repeated)
    compiled = {node for node, stage in stages.items() if stage % 2 and node not in repeated}
    roots = [node for node in graph.nodes if node not in compiled and node not in repeated]
    in_pytorch = set(bottom_up(roots, lambda node: _inputs_unless(node in compiled, node)))
    wanted = in_pytorch & compiled
    steps: dict[int, list[fx.Node | Piece]] = defaultdict(list)
    for stage in sorted({stages[node] for node in compiled}, reverse=True):
        outputs = [node for node in graph.nodes if node in wanted and stages[node] == stage]
        inside = repeated | {node for node in compiled if stages[node] == stage}
        if outputs:
            steps[stage].append(piece := _piece(outputs, inside))
            wanted.update(compiled.intersection(piece.inputs))
    for node in graph.nodes:
        if node in in_pytorch and node not in compiled:
            steps[stages[node]].append(node)
    return [step for stage in sorted(steps) for step in steps[stage]]


def _inputs_unless(condition: bool, node: fx.Node) -> list[fx.Node]:
    return [] if condition else node.all_input_nodes


def _piece(outputs: list[fx.Node], inside: Collection[fx.Node]) -> Piece:
    """Order the nodes by data flow, since PyTorch versions order parameters differently."""
    nodes = list(bottom_up(outputs, lambda node: _inputs_unless(node not in inside, node)))
    return Piece([n for n in nodes if n not in inside], [n for n in nodes if n in inside], outputs)


def _stages(
    graph: fx.Graph, refused: Collection[fx.Node], repeated: Collection[fx.Node]
) -> dict[fx.Node, int]:
    """A node that is repeated, or that picks a result, has the last stage of its inputs."""
    stages: dict[fx.Node, int] = {}
    last_effect = 0
    for node in graph.nodes:
        stage = max((stages[x] for x in node.all_input_nodes), default=0)
        if node.op == "output":
            stage = (max(stages.values(), default=0) | 1) + 1
        elif node in refused:
            stage += stage % 2
            if has_effect(node):
                stage = last_effect = max(stage, last_effect)
        elif node.op == "call_function" and node not in repeated and not is_item(node):
            stage |= 1
        stages[node] = stage
    return stages


def _views(graph: fx.Graph, refused: Collection[fx.Node]) -> set[fx.Node]:
    views = {node for node in graph.nodes if is_view(node) and node not in refused}
    return views | {user for view in views for user in view.users if is_item(user)}


def stitch(
    module: fx.GraphModule,
    steps: Sequence[fx.Node | Piece],
    compiled: Sequence[Piece],
) -> fx.GraphModule:
    """A module that first takes a runner for each piece in `compiled`. PyTorch runs the others."""
    graph = fx.Graph()
    runners = {piece: graph.placeholder(f"piece_{n}") for n, piece in enumerate(compiled)}
    copies = {x: graph.node_copy(x) for x in module.graph.find_nodes(op="placeholder")}
    for step in steps:
        if isinstance(step, Piece) and step in runners:
            call = graph.call_method("__call__", (runners[step], *map(copies.get, step.inputs)))
            for number, output in enumerate(step.outputs):
                copies[output] = graph.call_function(operator.getitem, (call, number))
            continue
        for node in step.members if isinstance(step, Piece) else [step]:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, graph)
