"""Functions with their branches and loop bodies as one graph, for an analysis that spans them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rocfuse import mlir
from rocfuse.dialects import control, dispatch, host
from rocfuse.dialects.graph import OpGraph, OpNode
from rocfuse.mlir import ir
from rocfuse.support.traversal import bottom_up


class JoinedGraph(OpGraph):
    """It has the nodes of the graphs that it joins, and is stale once one of them changes."""

    def __init__(self, graphs: Sequence[OpGraph]) -> None:
        super().__init__(graphs[0].block)
        self._all = [node for graph in graphs for node in graph.nodes()]
        self._nodes.update((x, node) for node in self._all for x in node.results)
        self.arguments = [x for graph in graphs for x in graph.block.arguments]
        self.passed: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        """What each argument of a body, and each result of a branch or a loop, may be given."""
        self.carried: dict[ir.Value, ir.Value] = {}
        """The next trip's value of each argument that a loop carries."""
        self.read_by_host: list[ir.Value] = []
        blocks = {dispatch.symbol(x.block.owner): x.block for x in graphs}
        for node in self._all:
            if node.name == host.READ_BACK:
                self.read_by_host += node.operation.operands
            elif control.is_control(node.operation):
                for call in control.calls_of(node.operation):
                    self._join(node, call, blocks[call.body])

    def _join(self, node: OpNode, call: control.Call, body: ir.Block) -> None:
        arguments, results = list(body.arguments)[1:], list(mlir.ops_in(body)[-1].operands)
        count = control.settings_of(node.operation).get("carried", 0)
        carried = list(zip(arguments[:count], results))
        untouched = zip(node.results[:count], call.operands)  # if there is no trip
        entering, leaving = zip(arguments, call.operands), zip(node.results, results)
        for target, source in (*entering, *leaving, *carried, *untouched):
            self.passed[target].append(source)
        self.carried.update(carried)
        self.read_by_host += results[len(node.results) :]  # a loop's condition

    def nodes(self) -> list[OpNode]:
        return self._all

    def origins(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """The values, where one that is only passed on gives way to what it may have been."""
        behind = bottom_up(values, lambda x: self.passed.get(x, ()))
        return [x for x in behind if x not in self.passed]

    def sources(self, values: Iterable[ir.Value]) -> list[OpNode]:
        return super().sources(self.origins(values))
