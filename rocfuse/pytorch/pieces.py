"""One piece of a graph: its Program, from the cache or the compiler, and its calls."""

import functools
import json
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from rocfuse.driver.compiler import compile_keyed
from rocfuse.frontends.aten import strides
from rocfuse.frontends.aten.graph import Graph, TooGeneral, key, output_name, symbols_of
from rocfuse.pytorch.describe import describe_piece, example
from rocfuse.pytorch.executors import OnGpu, Simulated, Values
from rocfuse.pytorch.options import Options
from rocfuse.pytorch.partition import Piece
from rocfuse.pytorch.weights import Executor, FrozenWeights
from rocfuse.runtime.format.manifest import ALIGNMENT
from rocfuse.runtime.program import Program
from rocfuse.runtime.shapes.solving import Solver
from rocfuse.storage.cache import Cache, key_of
from rocfuse.support.errors import Error
from rocfuse.support.imports import has_mlir
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import Condition, bounds, content, of, symbols_in
from rocfuse.types.extents.values import substitute

log = logging.getLogger("rocfuse.torch")


def graph_of(piece: Piece, frozen: Collection[fx.Node], into: Mapping[fx.Node, fx.Node]) -> Graph:
    """`into` has the input that an output may be written into."""
    inputs = {x: None if x in frozen else _read_strides(example(x)) for x in piece.inputs}
    graph = describe_piece(piece.members, inputs, piece.outputs)
    numbers = (piece.inputs.index(into[x]) if x in into else None for x in piece.outputs)
    return replace(graph, outputs=tuple(replace(x, into=n) for x, n in zip(graph.outputs, numbers)))


def _read_strides(tensor: Tensor) -> Shape:
    """The strides at which kernels read a tensor: its own, unless its elements interleave."""
    shape, steps = tensor.shape, tensor.stride()
    is_readable = strides.is_dense(shape, steps) or strides.is_nested(shape, steps)
    if tensor.numel() == 0 or not is_readable:
        steps = strides.dense(shape, range(len(shape)))
    return strides.significant(shape, steps)


def program_of(graph: Graph, arch: str, options: Options) -> Program | None:
    """If the compiler refuses, return None, or with symbols raise TooGeneral. Weights are zeros."""
    has_symbols, refusal = bool(symbols_of(graph)), key_of("aten symbols refused", key(graph))
    with Cache() as cache:
        if has_symbols and (reason := cache.read(refusal)) is not None:
            raise TooGeneral(*json.loads(bytes(reason)))

    def source() -> object:
        from rocfuse.frontends.aten.importer import import_graph

        return import_graph(graph)

    types = {x.name: x.value.type for x in graph.inputs if x.strides is None}
    zeros = {n: np.broadcast_to(np.zeros((), t.dtype.numpy), t.shape) for n, t in types.items()}
    choices = {name: getattr(options, name) for name in ("fusion", "numerics", "dtype")}
    try:
        program = compile_keyed(key(graph), source, zeros, arch=arch, **choices)
    except Error as problem:
        if not has_mlir():
            raise
        if has_symbols:
            everything = [symbol.name for symbol in symbols_of(graph)]
            names = problem.symbols if isinstance(problem, TooGeneral) else everything
            # Any other failure may pass, so it is kept only for a machine that cannot try again.
            if isinstance(problem, TooGeneral) or options.compile_only:
                with Cache() as cache:  # or a warm process would need MLIR only to hear it again
                    entry = json.dumps([problem.message, names]).encode()
                    cache.write(refusal, [memoryview(entry)])
            raise TooGeneral(problem.message, names) from None
        log.warning("rocfuse leaves %d ops to PyTorch: %s", len(graph.nodes), problem)
        return None
    launches = len(program.manifest.launches)
    log.info("rocfuse runs %d ops in %d launches on %s", len(graph.nodes), launches, arch)
    return program


class Runner:
    """Holds a piece's Program and its weights, for all sizes."""

    def __init__(self, piece: Piece, graph: Graph, program: Program, device: torch.device) -> None:
        self._piece, self._graph, self._device = piece, graph, device
        self._live = [n for n, x in enumerate(graph.inputs) if x.strides is not None]
        self._frozen = [n for n, x in enumerate(graph.inputs) if x.strides is None]
        names = (symbol.name for symbol in symbols_of(graph))
        kept = {form.output for form in program.manifest.state or ()}
        self._in_place = {
            number: self._live.index(x.into)
            for number, x in enumerate(graph.outputs)
            if x.into is not None and output_name(number) in kept
        }
        """For each output that the Program writes into a live input, that input's number."""
        tensors = len(self._live) - len(self._in_place)
        self._sizes = dict(zip(names, list(program.inputs.values())[tensors:]))
        self._solver = Solver(symbols_in(*(x.shape[1] for x in self._sizes.values())), self._sizes)
        self._conditions = program.planner.solver.conditions

        def load(weights: Mapping[str, Tensor]) -> Executor:
            bound = program.bind(weights) if weights else program
            return Simulated(bound) if device.type == "cpu" else OnGpu(bound, device)

        self._weights = FrozenWeights([graph.inputs[n].name for n in self._frozen], load)
        self._unfrozen = functools.cache(lambda: load({}))

    def misfits(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """The symbols whose values may break what the Program assumes, and what that is."""
        try:
            values = dict(self._values_at(sizes))
        except Error:
            return self._out_of_range(sizes)
        return {
            name: f"such that {Condition(slack)}"
            for slack in self._conditions
            if substitute(slack, values) < 0
            for name, type in self._sizes.items()
            if not set(type.symbols).isdisjoint(symbols_in(slack))
        }

    def _out_of_range(self, sizes: Mapping[str, int]) -> dict[str, str]:
        assumed = {name: type.shape[1] for name, type in self._sizes.items()}
        fitting = {
            symbol.name
            for symbol in symbols_in(*assumed.values())
            if assumed.get(symbol.name) == of(symbol)
            and symbol.least <= sizes[symbol.name] <= symbol.most
        }
        return {name: _described(name, n) for name, n in assumed.items() if name not in fitting}

    def _values_at(self, sizes: Mapping[str, int]) -> Values:
        """Map the graph's symbols to the Program's. Raise Error if they break an assumption."""
        values = self._solver.solve({name: (0, sizes[name]) for name in self._sizes})
        for name, type in self._sizes.items():
            if type.at(values).shape[1] != sizes[name]:
                raise Error(f"symbol {name!r} must be {type.shape[1]}, not {sizes[name]}")
        return tuple(values.items())

    def at(self, sizes: Mapping[str, int]) -> Callable[..., list[Tensor]]:
        """A function from the piece's inputs to its outputs. Every call pays for what it does."""
        live, frozen, weights, device = self._live, self._frozen, self._weights, self._device
        values, inputs = self._values_at(sizes), self._graph.inputs
        examples = [_Layout.of(example(self._piece.inputs[n]), sizes) for n in live]
        steps = (_at(x.strides, sizes) for x in inputs if x.strides is not None)
        wanted = [strides.significant(x.shape, s) for x, s in zip(examples, steps)]
        # Unless a tensor is always copied, one comparison shows that it need not be.
        usual = [x.steps if x.lies_at(s, device) else None for x, s in zip(examples, wanted)]
        allocators = [
            _allocator(_Layout.of(example(x), sizes), output.order, device)
            for number, (x, output) in enumerate(zip(self._piece.outputs, self._graph.outputs))
            if number not in self._in_place
        ]
        empties = [torch.empty(0, dtype=torch.uint8, device="cpu")] * len(self._sizes)
        nowhere = [0] * len(empties)
        in_place = sorted(self._in_place.items())
        executor = None if frozen else self._unfrozen()

        def rocfuse_piece(*given: Tensor) -> list[Tensor]:
            inputs: Sequence[Tensor] = [given[n] for n in live] if frozen else given
            addresses = list(map(Tensor.data_ptr, inputs))
            if list(map(Tensor.stride, inputs)) != usual or math.gcd(*addresses) % ALIGNMENT:
                inputs = [_conformed(x, steps, device) for x, steps in zip(inputs, wanted)]
                addresses = list(map(Tensor.data_ptr, inputs))
            outputs = [allocate() for allocate in allocators]
            addresses += (*nowhere, *map(Tensor.data_ptr, outputs))
            chosen = executor or weights.executor([given[n] for n in frozen])
            chosen.run((*inputs, *empties, *outputs), addresses, values)
            for number, source in in_place:
                outputs.insert(number, inputs[source])
            return outputs

        return rocfuse_piece


def _described(name: str, assumed: int) -> str:
    """Describe what was assumed of a symbol: a range, a multiple, or its tie to others."""
    span = "from {} to {}".format(*bounds(assumed))
    match [symbol.name for symbol in symbols_in(assumed)]:
        case [only] if only == name:
            return span
        case [only] if only.startswith(f"{name}/"):
            return f"a multiple of {content(assumed)} {span}"
    return str(assumed)


def _at(extents: Sequence[int], sizes: Mapping[str, int]) -> Shape:
    return tuple(substitute(n, sizes) for n in extents)


class _Layout(NamedTuple):
    shape: Shape
    steps: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor, sizes: Mapping[str, int]) -> "_Layout":
        return _Layout(_at(x.shape, sizes), _at(x.stride(), sizes), x.dtype, x.device)

    def lies_at(self, steps: Shape, device: torch.device) -> bool:
        has_strides = 0 in self.shape or strides.significant(self.shape, self.steps) == steps
        return has_strides and self.device == device


def _allocator(like: _Layout, order: Sequence[int], device: torch.device) -> Callable[[], Tensor]:
    shape, steps = like.shape, strides.dense(like.shape, order)
    if strides.significant(shape, like.steps) == strides.significant(shape, steps):
        steps = like.steps
    return functools.partial(torch.empty_strided, shape, steps, dtype=like.dtype, device=device)


def _conformed(tensor: Tensor, steps: Shape, device: torch.device) -> Tensor:
    """The tensor, or if the kernels cannot read it where it is, a copy that they can."""
    here = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    if _Layout(*here).lies_at(steps, device) and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    if tensor.device != device:  # a 0-d tensor: a fill does not wait for the GPU, as a copy would
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    distinct = tensor[tuple(slice(None if step else 1) for step in steps)]
    return distinct.new_empty_strided(distinct.shape, steps).copy_(distinct)
