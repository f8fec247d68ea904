"""The outliner: turns the groups of any plan into kernel functions and their dispatches."""

import functools
from collections import Counter

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.builder import Builder
from rocfuse.mlir import ir
from rocfuse.passes.fusion.conventions import Convention
from rocfuse.passes.fusion.graph import FusionNode, FusionValue, Graph
from rocfuse.passes.fusion.kernel import FusedKernel
from rocfuse.passes.fusion.plan import Plan
from rocfuse.passes.fusion.schedule import Schedule


def outline(graph: Graph, plan: Plan, convention: Convention) -> dict[str, FusedKernel]:
    """Apply `plan` and erase what is then dead. Returns the kernels by name, in launch order.

    A plan that cannot be applied raises Error before anything is changed.
    """
    return _Outliner(graph, Schedule(graph, plan, convention), convention).run()


class _Outliner:
    def __init__(self, graph: Graph, schedule: Schedule, convention: Convention) -> None:
        self._graph = graph
        self._schedule = schedule
        self._convention = convention
        self._context_type = ir.Type.parse(table.CONTEXT_TYPE)
        self._replacements: dict[FusionValue, ir.Value] = {}
        self._homes = Counter(node for kernel in schedule.kernels for node in kernel.body)
        """How many places an op ends up in. With one it is moved there, and not cloned."""
        self._homes.update(step for step in schedule.steps if isinstance(step, FusionNode))
        self._staying = set(schedule.steps)

    def run(self) -> dict[str, FusedKernel]:
        names, bodies = {}, {}
        for kernel, name, point in self._convention.declare(
            self._schedule.kernels, self._graph.function
        ):
            names[kernel] = name
            with point, self._location(kernel):
                bodies[kernel] = self._declare(kernel, name)
        # Uses are redirected while the members are all still in the block.
        self._rebuild_block(names)
        for kernel, body in bodies.items():
            with ir.InsertionPoint(body), self._location(kernel):
                self._fill(kernel, body)
        self._erase_leftovers()
        return {names[kernel]: kernel for kernel in self._schedule.kernels}

    def _location(self, kernel: FusedKernel) -> ir.Location:
        return (kernel.members[0] if kernel.members else self._graph.terminator).location

    # The calling side

    def _rebuild_block(self, names: dict[FusedKernel, str]) -> None:
        """Line the steps up before the terminator, which leaves all other ops above them."""
        terminator = self._graph.terminator.operation
        copied = {kernel: operand for operand, kernel in self._schedule.copies.items()}
        with ir.InsertionPoint(terminator):
            for step in self._schedule.steps[:-1]:
                if isinstance(step, FusionNode):
                    step.operation.move_before(terminator)
                    continue
                with self._location(step):
                    results = self._dispatch(step, names[step])
                if step in copied:
                    terminator.operands[copied[step]] = results[0]
                    continue
                for output, result in zip(step.outputs, results):
                    output.handle.replace_all_uses_with(result)
                    self._replacements[output] = result

    def _dispatch(self, kernel: FusedKernel, name: str) -> list[ir.Value]:
        context = self._schedule.context_of(kernel)
        operands = [self._current(context) if context else self._any_context]
        for argument in kernel.arguments:
            value, passed = self._current(argument), self._passed_type(argument)
            if value.type != passed:
                value = mlir.create("tensor.reshape", [value, self._shape_of_one], passed)
            operands.append(value)
        types = [output.type for output in kernel.outputs]
        for output, tensor in zip(kernel.outputs, types):
            old = self._schedule.destination_of(output)
            operands.append(self._current(old) if old else constants.empty(tensor))
        attributes = {"kernel": ir.FlatSymbolRefAttr.get(name), **self._not_yet_compiled}
        op = ir.Operation.create(self._convention.dispatch_op, types, operands, attributes)
        return list(op.results)

    def _current(self, value: FusionValue) -> ir.Value:
        return self._replacements.get(value, value.handle)

    def _passed_type(self, argument: FusionValue) -> ir.Type:
        tensor = argument.type
        if self._convention.takes_rank_0 or tensor.rank > 0:
            return tensor
        return ir.RankedTensorType.get([1], tensor.element_type)

    @functools.cached_property
    def _not_yet_compiled(self) -> dict[str, ir.Attribute]:
        zero = mlir.i64(0)
        return {"kernel_binary": ir.StringAttr.get(""), "grid_size": zero, "block_size": zero}

    @functools.cached_property
    def _shape_of_one(self) -> ir.Value:
        index = ir.IndexType.get()
        tensor = ir.RankedTensorType.get([1], index)
        one = ir.DenseElementsAttr.get_splat(tensor, ir.IntegerAttr.get(index, 1))
        return mlir.create("arith.constant", (), tensor, value=one)

    @functools.cached_property
    def _any_context(self) -> ir.Value:
        """A copy and the `tensor` ops name no context, but their dispatch needs one."""
        for argument in mlir.body_of(self._graph.function).arguments:
            if argument.type == self._context_type:
                return argument
        return mlir.create("ub.poison", (), self._context_type)

    def _erase_leftovers(self) -> None:
        def is_left_over(node: FusionNode) -> bool:
            return node not in self._staying and self._homes[node] != 1

        leftovers = [*self._graph.dead, *filter(is_left_over, self._graph.nodes)]
        for node in sorted(leftovers, key=lambda node: -node.index):
            node.operation.erase()

    # The kernel's side

    def _declare(self, kernel: FusedKernel, name: str) -> ir.Block:
        inputs = [self._passed_type(argument) for argument in kernel.arguments]
        signature = ir.FunctionType.get(inputs, [output.type for output in kernel.outputs])
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "function_type": ir.TypeAttr.get(signature),
            dispatch.ARCH: ir.StringAttr.get(self._convention.arch),
            dispatch.KERNEL: ir.UnitAttr.get(),
        }
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        return function.regions[0].blocks.append(*inputs)

    def _fill(self, kernel: FusedKernel, body: ir.Block) -> None:
        context = mlir.create("ub.poison", (), self._context_type)
        inside = dict(zip(kernel.arguments, body.arguments))
        end = mlir.create("func.return")
        with ir.InsertionPoint(end):
            for node in sorted(kernel.body, key=lambda node: node.index):
                operands = self._operands(node, context, inside)
                if self._homes[node] == 1:
                    op = node.operation
                    op.move_before(end)
                else:
                    op = node.operation.clone().operation
                slots = op.operands
                for number, operand in enumerate(operands):
                    slots[number] = operand
                inside.update(zip(node.outputs, op.results))
        end.erase()
        mlir.create("func.return", [inside[output] for output in kernel.outputs])

    def _operands(
        self, node: FusionNode, context: ir.Value, inside: dict[FusionValue, ir.Value]
    ) -> list[ir.Value]:
        """What stands for each of `node`'s operands in a kernel."""
        inputs = node.operands[1 : -len(node.outputs)] if node.context else node.operands
        operands = [inside[x] if x in inside else _result_shape(node) for x in inputs]
        if not node.context:
            return operands
        if self._convention.keeps_destinations:
            return [context, *operands, *(inside[value] for value in node.destinations)]
        fresh = [constants.empty(result.type) for result in node.outputs]
        return [context, *operands, *fresh]


def _result_shape(node: FusionNode) -> ir.Value:
    """Build the result's shape, which is a supported op's only non-constant static input."""
    assert node.op and len(node.static_inputs) == 1
    return Builder(None).integers(node.op.result.shape)
