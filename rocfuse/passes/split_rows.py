"""Splits reductions with few, long rows in two, since one workgroup reduces one row."""

import math
from dataclasses import dataclass

from rocfuse.elements.spaces import Rows
from rocfuse.passes.infra.base import DEFAULT_ARCH
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.passes.rewrites.stages import EXPANSIONS, Stages
from rocfuse.targets.products import typical_gpu

# Rows that run along memory: a workgroup takes one.
WORKGROUPS_PER_UNIT = 8
LONG_ROW = 32 * 1024
FEW_ROWS_PER_UNIT = 2
SHORTEST_PART = 4096

# Rows that run across memory, as columns do: a workgroup takes several neighbours.
COLUMNS_PER_WORKGROUP = 128
COLUMN_WORKGROUPS_PER_UNIT = 2
LARGE_TENSOR_BYTES = 4 * 2**20
SHORTEST_COLUMN_PART = 16


@dataclass(frozen=True)
class SplitRows(GraphPass):
    """Reduce few, long rows in two stages, so that the first fills the GPU."""

    name = "split-rows"

    arch: str = DEFAULT_ARCH

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        units = typical_gpu(self.arch).compute_units
        changed = False
        for node in graph.nodes():
            if not (node.name in EXPANSIONS and (op := node.op) and op.definition.rows):
                continue
            rows = op.definition.rows(op)
            stages = Stages(graph.build, rows, parts_wanted(rows.typical, units))
            if stages.parts > 1:
                with graph.before(node):
                    values = EXPANSIONS[op.name](stages, op)
                for result, value in zip(node.results, values):
                    graph.replace(result, value)
                changed = True
        if changed:
            graph.remove_dead_code()


def parts_wanted(rows: Rows, units: int) -> int:
    """Roughly how many parts each row should be cut into, on a GPU of `units` compute units."""
    if rows.count == 0:
        return 1
    if rows.run_along_memory:
        workgroups, most = rows.count, rows.length // SHORTEST_PART
        aim = WORKGROUPS_PER_UNIT * units
        is_idle = rows.length > LONG_ROW and workgroups < FEW_ROWS_PER_UNIT * units
    else:
        workgroups = math.ceil(rows.count / COLUMNS_PER_WORKGROUP)
        # The second stage has as few workgroups as the whole had, so it must stay short.
        most = min(rows.length // SHORTEST_COLUMN_PART, 2 * math.isqrt(rows.length))
        is_large = rows.count * rows.length * rows.dtype.bytes > LARGE_TENSOR_BYTES
        aim = COLUMN_WORKGROUPS_PER_UNIT * units
        is_idle = is_large and workgroups < aim
    wanted = math.ceil(aim / workgroups)
    return max(1, min(wanted, most)) if is_idle else 1
