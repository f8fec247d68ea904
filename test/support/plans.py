"""What every fusion plan must satisfy, checked without compiling, and graphs that strain it.

To try other seeds than the suite's: `cd test && python -m support.plans FIRST LAST [--simulate]`.
"""

import random
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from support.graphs import ARCHITECTURES, graph, main_graph
from support.random_graphs import DTYPES, Grower, bits

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.checking.selftest.verdict import run_regardless
from rocfuse.dialects import dispatch
from rocfuse.elements.terms import Dot
from rocfuse.lowering.analysis.formulas import map_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, shared_rows
from rocfuse.lowering.families.gemm.routing import is_worth_tiling
from rocfuse.mlir import ir
from rocfuse.passes.fuse import PLANNERS, Fuse
from rocfuse.passes.fusion.by_cost.state import MOST_BUFFERS
from rocfuse.passes.fusion.conventions import NativeConvention
from rocfuse.passes.fusion.graph import graphs_in
from rocfuse.passes.fusion.group_legality import require_legal
from rocfuse.passes.fusion.plan import Reason, complete
from rocfuse.passes.fusion.profile import work_of
from rocfuse.passes.fusion.schedule import Schedule
from rocfuse.targets import cost
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu

FOREIGN = "other.identity"


def foreign(x):
    """An op that rocfuse does not know. These tests take it to give its operand back."""
    return mlir.create(FOREIGN, [x], x.type)


def short_name(node):
    return node.name.rpartition(".")[2].removeprefix("reduce_")


@dataclass
class Planned:
    """A plan and its kernels, on IR that is left as it was."""

    module: object
    arch: str
    graph: object
    plan: object
    kernels: list

    @property
    def ops(self):
        """For each kernel in launch order, its ops without the reshapes."""
        return [
            " ".join(short_name(m) for m in kernel.members if not m.is_reshape)
            for kernel in self.kernels
        ]

    @property
    def reasons(self):
        return {(short_name(a), short_name(b)): why for (a, b), why in self.plan.unfused.items()}

    @property
    def seconds(self):
        total = 0
        with self.module.context, ir.Location.unknown():
            for kernel in self.kernels:
                buffers = (*kernel.arguments, *kernel.outputs)
                moved = cost.Work(sum(mlir.type_of(x.handle).bytes for x in buffers))
                work = sum((work_of(member.op) for member in kernel.members), moved)
                total += cost.seconds(work, typical_gpu(self.arch))
        return total


def planned(module, arch="gfx942", planner="graph"):
    with module.context, ir.Location.unknown():
        [block] = graphs_in(module.operation, ("main_graph",))
        plan = complete(block, PLANNERS[planner](block, typical_gpu(arch)))
        schedule = Schedule(block, plan, NativeConvention(module.operation, arch))
    left = [s for s in schedule.steps if getattr(s, "view", None) and not s.is_reshape]
    assert not left, f"{left[0].name} is in no kernel"
    return Planned(module, arch, block, plan, schedule.kernels)


def legal(module, arch="gfx942"):
    """The graph planner's plan, once every kernel and every reason in it has been checked."""
    found = planned(module, arch)
    with module.context, ir.Location.unknown():
        for kernel in found.kernels:
            assert len(kernel.arguments) + len(kernel.outputs) <= MOST_BUFFERS
            if kernel.members:
                require_legal(kernel, architecture(arch), short_name)
        cores = Counter(m for kernel in found.kernels for m in kernel.members if is_core(m))
        assert set(cores.values()) <= {1}, "a contraction or a reduction is in two kernels"
        check_reasons(found)
    return found


def is_core(node):
    return bool(node.op.definition.product or shared_rows(node.op))


def check_reasons(found):
    homes, stored = defaultdict(list), set()
    for kernel in found.kernels:
        stored.update(output.producer for output in kernel.outputs)
        for member in kernel.members:
            homes[member].append(kernel)

    def is_in_core_kernel(node):
        return any(is_core(member) for kernel in homes[node] for member in kernel.members)

    for producer, consumer in found.graph.edges():
        reason = found.plan.unfused.get((producer, consumer))
        edge = f"{producer.name} -> {consumer.name}: {reason}"
        if not producer.op or not consumer.op:
            assert reason is Reason.UNSUPPORTED, edge
        elif not homes[consumer]:
            assert reason is Reason.ALIAS or not consumer.is_reshape, edge
        elif all(producer in kernel.body for kernel in homes[consumer]):
            assert reason is None, edge
        elif reason is Reason.STORED_ANYWAY:
            assert producer in stored and not is_core(producer), edge
        elif reason in (Reason.CYCLE, Reason.LATER_CORE, Reason.OTHER_PLACES, Reason.OTHER_ROWS):
            assert is_in_core_kernel(producer), edge
        elif reason is Reason.TWO_CORES:
            assert is_in_core_kernel(consumer) or is_in_core_kernel(producer), edge
        else:
            assert reason not in (None, Reason.ALIAS, Reason.UNSUPPORTED), edge


def drop_foreign_ops(module):
    for op in mlir.ops_in(mlir.body_of(main_graph(module))):
        if op.name == FOREIGN:
            op.results[0].replace_all_uses_with(op.operands[0])
            op.erase()


def groups_of(found, names):
    return sorted(sorted(names[m.operation] for m in kernel.members) for kernel in found.kernels)


def shuffle(module, seed):
    """Another order of the same ops, in which those with unknown effects keep theirs."""
    *ops, terminator = mlir.ops_in(mlir.body_of(main_graph(module)))
    waiting = {op: {mlir.defining_op(x) for x in op.operands} - {None} for op in ops}
    pinned = [op for op in ops if op.name == FOREIGN]
    for earlier, later in pairwise(pinned):
        waiting[later].add(earlier)
    chooser, done = random.Random(seed), set()
    while waiting:
        op = chooser.choice([op for op, needed in waiting.items() if needed <= done])
        op.move_before(terminator)
        done.add(op)
        del waiting[op]


class Tangler(Grower):
    """Graphs with more cores, views and shared values than usual, and with awkward tensors."""

    def grow(self, b):
        self.b = b
        shape = self.random.choices((1, 2, 4, 4, 12, 12, 16), k=self.random.choice((2, 2, 3, 4)))
        shape[0] = min(shape[0], 16 if len(shape) == 2 else 2)
        self.values.append(self.argument(shape, self.random.choice(DTYPES[:8] + DTYPES)))
        views = [self.transpose, self.reshape, self.slice] * 2
        views += [self.pad, self.concat, self.concat, self.insert, self.repeat, self.gather]
        cores = [self.matmul, self.reduce, self.norm] * 2 + [self.conv, self.conv, self.pool]
        steps = [self.pointwise, self.combine] * 4 + [self.cast, self.emptied, self.unknown]
        steps += views * self.random.randint(0, 2) + cores * self.random.randint(1, 2)
        wanted = self.random.randint(4, 24)
        while len(self.values) < wanted:
            x = self.random.choice(self.values[-self.random.choice((1, 1, 3, 24)) :])
            t = mlir.type_of(x)
            step = self.random.choice(steps if t.size else (self.cast, self.transpose, self.fold))
            result = step(x, t)
            if result is not None and result != x and mlir.type_of(result).size <= 3000:
                self.values.append(result)
        ends = [x for x in self.values if not list(x.uses)]
        return ends + self.random.sample(self.values, self.random.randint(0 if ends else 1, 3))

    def combine(self, x, t):
        """With any other value that broadcasts, which makes diamonds."""

        def fits(other):
            pairs = zip(reversed(mlir.type_of(other).shape), reversed(t.shape))
            return all(a == b or 1 in (a, b) for a, b in pairs)

        other = self.random.choice(list(filter(fits, self.values)))
        return self.b.op("hip.max", *self.random.sample([x, self.b.cast(other, t.dtype)], 2))

    def emptied(self, x, t):
        return self.b.slice(x, t.rank - 1, 0, 0) if t.rank and self.chance(0.4) else None

    def fold(self, x, t):
        """Nothing, summed or joined to something."""
        axis = t.shape.index(0)
        if t.dtype.is_bool or self.chance(0.4):
            shape = (*t.shape[:axis], 3, *t.shape[axis + 1 :])
            return self.b.concat([x, self.argument(shape, t.dtype)], axis)
        if t.rank >= 2 and self.chance(0.5):
            return self.b.op("hip.matmul", x, self.argument((t.shape[-1], 4), t.dtype))
        return self.b.op("hip.reduce_sum", x, self.b.integers([axis]))

    def unknown(self, x, t):
        return foreign(x)


def tangled_graph(seed):
    tangler = Tangler(seed)
    return graph(tangler.grow), tangler.inputs


def check_seed(seed):
    arch = ARCHITECTURES[seed % len(ARCHITECTURES)]
    module, inputs = tangled_graph(seed)
    found, chains = legal(module, arch), planned(module, arch, "chains")
    is_no_worse = len(found.ops) <= len(chains.ops) and found.seconds <= 1.02 * chains.seconds
    assert is_no_worse, f"{found.ops} is worse than the chains {chains.ops}"

    names = {node.operation: node.index for node in found.graph.nodes}
    groups = groups_of(found, names)
    shuffle(module, seed)
    assert groups_of(planned(module, arch), names) == groups, "the order of the ops matters"

    Fuse(arch, merge_siblings=False).run(module)
    with module.context, ir.Location.unknown():
        for kernel in map(KernelGraph.of, dispatch.kernels_in(module.operation)):
            if kernel.product and not is_worth_tiling(kernel.product):
                assert sum(isinstance(t, Dot) for t in map_formulas(kernel).terms) <= 1
    original, _ = tangled_graph(seed)
    results = []
    for each in (original, module):
        drop_foreign_ops(each)
        with np.errstate(all="ignore"):
            results.append([bits(x) for x in evaluate(main_graph(each), inputs)])
    assert results[0] == results[1], "the reference gives other results"


def simulate_seed(seed, planners=("none", "chains", "graph")):
    arch = ARCHITECTURES[seed % len(ARCHITECTURES)]
    module, inputs = tangled_graph(seed)
    drop_foreign_ops(module)
    programs = [rocfuse.compile(module, arch=arch, fusion=planner) for planner in planners]
    first, *others = ([bits(x) for x in run_regardless(p, inputs)] for p in programs)
    assert all(other == first for other in others), "the bits differ from those without fusion"


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            if "--simulate" in sys.argv:
                simulate_seed(seed)
            else:
                check_seed(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r}", flush=True)
        if seed % 100 == 99:
            print(f"up to seed {seed}", flush=True)
