"""What a block will hold once a plan is applied, and in which order. Changes no IR."""

import functools
from collections.abc import Sequence
from itertools import pairwise

from rocfuse import mlir
from rocfuse.passes.fusion.conventions import Convention
from rocfuse.passes.fusion.graph import FusionNode, FusionValue, Graph
from rocfuse.passes.fusion.kernel import FusedKernel
from rocfuse.passes.fusion.plan import Group, Plan
from rocfuse.support.traversal import bottom_up

Step = FusionNode | FusedKernel
"""An op that stays in the block, or a dispatch."""


class Schedule:
    """Raises Error for a plan that cannot be applied."""

    def __init__(self, graph: Graph, plan: Plan, convention: Convention) -> None:
        self._convention = convention
        self._clones = functools.cache(convention.clones)
        kernels = {group: self._kernel(n, group) for n, group in enumerate(plan.groups)}
        self._provider = {
            node: kernels[group] for node, group in plan.all_providers().items() if group
        }
        for node, kernel in self._provider.items():
            if node not in kernel.body:
                raise mlir.error_at(node.location, f"'{node.name}' op is not in its provider")

        self._terminator = graph.terminator
        self.copies = {
            operand: self._copy(len(kernels) + n, graph.terminator.operands[operand])
            for n, operand in enumerate(plan.copies)
        }
        """The copies, by the terminator operand that each stands in for."""
        self.steps = self._ordered(self._live_steps(graph))
        self.kernels = [step for step in self.steps if isinstance(step, FusedKernel)]

    def context_of(self, kernel: FusedKernel) -> FusionValue | None:
        return next(filter(None, (member.context for member in kernel.members)), None)

    def destination_of(self, output: FusionValue) -> FusionValue | None:
        """The `outs` of a dispatch for `output`, unless it is to be a fresh one."""
        node = output.producer
        if not self._convention.keeps_destinations or node is None or not node.destinations:
            return None
        return node.destinations[node.outputs.index(output)]

    def _kernel(self, number: int, group: Group) -> FusedKernel:
        body = set(group.nodes)
        kernel = FusedKernel(number, sorted(body, key=lambda node: node.index), body)
        for member in kernel.members:
            if member.op is None:
                raise mlir.error_at(member.location, f"'{member.name}' op cannot be in a kernel")
            kernel.take_inputs(member.inputs, self._clones)
        if self._convention.keeps_destinations:
            kernel.take_destinations()
        kernel.take_static_inputs()
        return kernel

    def _copy(self, number: int, value: FusionValue) -> FusedKernel:
        kernel = FusedKernel(number, (), set(), outputs=[value])
        kernel.take_inputs([value], self._clones)
        return kernel

    def _live_steps(self, graph: Graph) -> dict[Step, list[Step]]:
        """Every step that an impure op depends on, with the steps that must come before it.

        This also finds the outputs: the results of members that some live step needs.
        """
        impure = [node for node in graph.nodes if not node.is_pure]
        roots: list[Step] = [*impure, *self.copies.values()]
        before: dict[Step, list[Step]] = {step: [] for step in roots}
        for earlier, later in pairwise(impure):
            before[later].append(earlier)
        before[self._terminator] += self.copies.values()

        work = [(step, value) for step in roots for value in self._reads(step)]
        stored: set[FusionValue] = set()
        while work:
            step, value = work.pop()
            if value.producer is None:
                continue
            source: Step = self._provider.get(value.producer, value.producer)
            before[step].append(source)
            if source not in before:
                before[source] = []
                work += ((source, operand) for operand in self._reads(source))
            if isinstance(source, FusedKernel) and value not in stored:
                stored.add(value)
                source.outputs.append(value)
                if destination := self.destination_of(value):
                    work.append((source, destination))
        for step, earlier_steps in before.items():
            nodes = step.body if isinstance(step, FusedKernel) else [step]
            earlier_steps += (source for node in nodes for source in node.waits_for)
        return before

    def _reads(self, step: Step) -> Sequence[FusionValue]:
        if isinstance(step, FusedKernel):
            return [*filter(None, [self.context_of(step)]), *step.arguments]
        copied = self.copies if step is self._terminator else ()
        return [*(x for n, x in enumerate(step.operands) if n not in copied), *step.captures]

    def _ordered(self, before: dict[Step, list[Step]]) -> list[Step]:
        """Keep the block's order, with each dispatch at its last op unless it is needed earlier."""

        def place(step: Step) -> float:
            if isinstance(step, FusionNode):
                return step.index
            return step.members[-1].index if step.members else self._terminator.index - 0.5

        steps: dict[Step, None] = {}
        for step in bottom_up(sorted(before, key=place), lambda s: sorted(before[s], key=place)):
            if not all(earlier in steps for earlier in before[step]):
                node = step if isinstance(step, FusionNode) else step.members[0]
                message = f"the fusion plan has a cycle through this '{node.name}' op"
                raise mlir.error_at(node.location, message)
            if isinstance(step, FusedKernel):
                self._order_outputs(step)
            steps[step] = None
        return list(steps)

    def _order_outputs(self, kernel: FusedKernel) -> None:
        if len(kernel.outputs) == 1:
            return
        if not self._convention.several_outputs:
            message = f"a group has several outputs, but '{self._convention.dispatch_op}' has one"
            raise mlir.error_at(kernel.members[0].location, message)
        needed = set(kernel.outputs)
        kernel.outputs = [x for member in kernel.members for x in member.outputs if x in needed]
