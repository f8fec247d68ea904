"""A traced graph as a callable, compiled once with its symbols, or else for each set of sizes."""

import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from rocfuse.frontends.aten.graph import Real, with_extents
from rocfuse.pytorch import branches, mutations, pieces, support
from rocfuse.pytorch.describe import example, name_of, results_of
from rocfuse.pytorch.options import Options
from rocfuse.pytorch.partition import Piece, has_effect, partition, stitch
from rocfuse.pytorch.sizes import (
    CannotTakeSymbols,
    Sizes,
    Traced,
    is_size,
    is_symbolic,
    may_be_negative,
)
from rocfuse.pytorch.variants import Compiled, GraphVariant
from rocfuse.types.extents.values import substitute

log = logging.getLogger("rocfuse.torch")

_OFFSET_READERS = ("as_strided", "sym_storage_offset")


class CompiledGraph:
    """`constant` numbers the arguments that are parameters or buffers, and may be frozen.

    `updated` has the number of the argument for each result that is an argument's new value.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        constant: Collection[int],
        updated: Mapping[int, int],
    ) -> None:
        self._updated = updated
        self._module, self._options, self._constant = module, options, constant
        given = module.graph.find_nodes(op="placeholder")
        self._symbolic = [n for n, x in enumerate(given) if x.users and is_symbolic(example(x))]
        self._reads_offsets = any(
            name_of(x).startswith(_OFFSET_READERS) for x in module.graph.nodes
        )
        self._signed = [n for n in self._symbolic if may_be_negative(example(given[n]))]
        self._by_signs: dict[tuple[bool, ...], GraphVariant] = {}
        """A symbol is never negative, so it stands for an integer's magnitude."""
        self._by_sizes: dict[tuple[object, ...], Compiled] = {}
        self._takes_symbols = bool(self._symbolic)
        self._lock = threading.Lock()
        # AOTAutograd then passes one list. Its wrappers copy only the attributes of an instance.
        self._boxed_call = True

    def __call__(self, arguments: list[Any]) -> Any:
        return self.for_call(arguments)(*arguments)

    def for_call(self, arguments: Sequence[Any]) -> Compiled:
        compiled = self._with_symbols(arguments) if self._takes_symbols else None
        return compiled or self._with_numbers(arguments)

    def _with_symbols(self, arguments: Sequence[Any]) -> Compiled | None:
        signs = tuple([arguments[n] < 0 for n in self._signed])
        try:
            if signs not in self._by_signs:
                with self._lock:
                    if signs not in self._by_signs:
                        sizes = Sizes(self._module, arguments)
                        self._by_signs[signs] = GraphVariant(sizes, self._build, arguments)
            return self._by_signs[signs].for_call(arguments)
        except CannotTakeSymbols as problem:
            log.warning("rocfuse compiles a graph for each set of sizes: %s", problem)
            self._takes_symbols = False
            return None

    def _with_numbers(self, arguments: Sequence[Any]) -> Compiled:
        sizes = tuple(self._sizes(arguments[n]) for n in self._symbolic)
        if sizes not in self._by_sizes:
            with self._lock:
                if sizes not in self._by_sizes:
                    module = _specialised(self._module, arguments) if sizes else self._module
                    self._by_sizes[sizes] = self._build(module, arguments).at({})
        return self._by_sizes[sizes]

    def _sizes(self, value: Any) -> object:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        return value.shape, value.stride(), self._reads_offsets and value.storage_offset()

    def _build(self, module: fx.GraphModule, arguments: Sequence[Any]) -> "_Pieces":
        frozen = [n for n in self._constant if _can_freeze(arguments[n])]
        return _Pieces(module, self._options, frozen, self._updated)


def _specialised(module: fx.GraphModule, arguments: Sequence[Any]) -> fx.GraphModule:
    """The same graph, with numbers in the place of its symbols."""
    trace = make_fx(lambda *given: module(*given), tracing_mode="fake", _allow_non_fake_inputs=True)
    # A tensor that is passed twice must still have two placeholders.
    return trace(*(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments))


def _can_freeze(value: Any) -> bool:
    """Tensors made in inference mode cannot be frozen, as they have no version counter."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return False
    return value.is_floating_point() and value.numel() > 1


class _Pieces:
    """A graph with its pieces compiled, for whichever values of its symbols they can take."""

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        constant: Collection[int],
        updated: Mapping[int, int],
    ) -> None:
        graph = module.graph
        graph.eliminate_dead_code(lambda node: has_effect(node) and not _is_redundant(node))
        compiled = partial(CompiledGraph, options=options, constant=(), updated={})
        branches.compile_branches(graph, compiled, both=options.compile_only)
        module.recompile()
        given = graph.find_nodes(op="placeholder")
        self._numbers = [example(x) for x in given if is_size(x)]
        self._forward, self._runners = module.forward, dict[Piece, pieces.Runner]()
        self._is_dry = options.compile_only
        if writer := next((node for node in graph.nodes if _writes_in_place(node)), None):
            log.warning("rocfuse leaves a graph to PyTorch: %s writes in place", writer.target)
            return
        state = (given[len(self._numbers) + n] for n in constant)
        frozen = {x for x in state if not isinstance(example(x), Traced)}
        device = _device_of(graph, options)
        refused = support.refusals(graph, device)
        steps = partition(graph, refused)
        new_values = mutations.new_values(graph, given[len(self._numbers) :], updated)
        for piece in (step for step in steps if isinstance(step, Piece)):
            described = pieces.graph_of(piece, frozen, mutations.in_place(piece, new_values))
            program = pieces.program_of(described, options.arch_for(device), options)
            if program is not None:
                self._runners[piece] = pieces.Runner(piece, described, program, device)
        support.report(refused)
        if self._runners and not self._is_dry:
            self._forward = stitch(module, steps, list(self._runners)).forward

    def misfits(self, sizes: Mapping[str, int]) -> dict[str, str]:
        runners = self._runners.values()
        return {name: why for runner in runners for name, why in runner.misfits(sizes).items()}

    def at(self, sizes: Mapping[str, int]) -> Compiled:
        calls = [] if self._is_dry else [runner.at(sizes) for runner in self._runners.values()]
        return partial(self._forward, *calls, *(_at(x, sizes) for x in self._numbers))


def _at(number: Any, sizes: Mapping[str, int]) -> Any:
    number = with_extents(number, lambda n: substitute(n, sizes))
    return number.value() if isinstance(number, Real) else number


def _is_redundant(node: fx.Node) -> bool:
    return name_of(node) == "_assert_tensor_metadata"  # Dynamo's guards have checked as much


def _writes_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _device_of(graph: fx.Graph, options: Options) -> torch.device:
    """The one that the pieces are for: the graph's first, of the best kind that it may use."""
    values = (x for node in graph.nodes for x in results_of(node))
    devices = [x.device for x in values if isinstance(x, torch.Tensor | Traced)]
    kinds = options.device_kinds
    usable = (device for kind in kinds for device in devices if device.type == kind)
    return next(usable, torch.device(kinds[0]))
