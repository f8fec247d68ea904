"""Compiling what can be compiled of a model, and finding out which nodes cannot."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx

from rocfuse.frontends.onnx.initializers import NotImportable
from rocfuse.frontends.onnx.liveness import names_of
from rocfuse.frontends.onnx.loading import TensorReader
from rocfuse.onnxruntime import input_types
from rocfuse.onnxruntime.cpu import Cpu
from rocfuse.onnxruntime.graph import Graph
from rocfuse.onnxruntime.partitioning import (
    Part,
    joined,
    outputs_of,
    partition,
    pays_for_its_copies,
)
from rocfuse.onnxruntime.steps import Chain, Compiled, OnCpu, Step, TypedWhenRun
from rocfuse.runtime.arguments import listed
from rocfuse.runtime.program import Program
from rocfuse.support.errors import Error

log = logging.getLogger("rocfuse")

_TOO_SMALL = "they are too little work to pay for copying their tensors"
_NOT_PASSED = "it has a type that cannot be passed to or from onnxruntime"


class Planner:
    def __init__(
        self,
        compile: Callable[[object], Program],
        device: str | None,
        reader: TensorReader,
        cpu: Cpu,
    ) -> None:
        self._compile, self._device, self._reader, self._cpu = compile, device, reader, cpu
        self.cpu_nodes: dict[str, None] = {}
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def plan(self, model: onnx.ModelProto, source: object = None, is_part: bool = False) -> Step:
        """The model's inputs have types. `source` is the user's file of it, if it has one."""
        graph = Graph(model)
        refused: dict[int, str] = {}
        programs: dict[tuple[object, ...], Program] = {}
        while True:
            parts = partition(graph, refused)
            for part, outputs in zip(parts, outputs_of(graph, parts)):
                key, cut = (part, *outputs), graph.cut(part.nodes, outputs)
                if not part.is_compiled or key in programs or input_types.lacks_types(cut):
                    continue
                is_whole = source and len(parts) == 1 and _has_the_same_ends(cut, graph)
                try:
                    programs[key] = self._compile(source if is_whole else self._reader.inlined(cut))
                    if len(parts) > 1 or is_part:
                        _require_passable(programs[key])
                except Error as problem:
                    programs.pop(key, None)
                    if not (culprits := _blame(graph, part, outputs, problem)):
                        return self._on_cpu(model)  # it has no nodes at all
                    refused |= culprits
                    for number in culprits:
                        graph.never_copy(number)
                    break
            else:
                return self._assemble(graph, parts, programs, refused, is_part)

    def _assemble(
        self,
        graph: Graph,
        parts: Sequence[Part],
        programs: Mapping[tuple[object, ...], Program],
        refused: dict[int, str],
        is_part: bool,
    ) -> Step:
        kept: list[Part] = []
        compiled: dict[Part, Step] = {}
        for part, outputs in zip(parts, outputs_of(graph, parts)):
            cut, program = graph.cut(part.nodes, outputs), programs.get((part, *outputs))
            if (
                program
                and (refused or is_part)
                and not pays_for_its_copies(program, len(part.nodes))
            ):
                refused = refused | dict.fromkeys(part.nodes, _TOO_SMALL)
                part = replace(part, is_compiled=False)
            elif program:
                twin = partial(self._on_cpu, cut)
                compiled[part] = Compiled(program, outputs, self._device, twin, self._report_misfit)
            elif part.is_compiled:
                compiled[part] = TypedWhenRun(cut, partial(self.plan, is_part=True))
            kept.append(part)
        parts = joined(kept)
        steps = [
            compiled.get(part) or self._on_cpu(graph.cut(part.nodes, outputs))
            for part, outputs in zip(parts, outputs_of(graph, parts))
        ]
        self.report({graph.label(number): refused[number] for number in sorted(refused)})
        return Chain(steps, graph.outputs)

    def _on_cpu(self, model: onnx.ModelProto) -> Step:
        def start(typed: onnx.ModelProto) -> Step:
            typed = self._reader.inlined(typed)
            for info in typed.graph.input:  # an inferred shape that is wrong would refuse a run
                if info.type.HasField("tensor_type"):
                    info.type.tensor_type.ClearField("shape")
            return OnCpu(self._cpu.part(typed))

        return TypedWhenRun(model, start) if input_types.lacks_types(model) else start(model)

    def report(self, reasons: Mapping[str, str]) -> None:
        """Say why these nodes are left to onnxruntime, unless that has been said of them."""
        by_reason = defaultdict(list)
        with self._lock:
            for node, reason in reasons.items():
                if node not in self.cpu_nodes:
                    self.cpu_nodes[node] = None
                    by_reason[reason].append(node)
        if by_reason:
            lines = (f"\n  {listed(nodes)}: {reason}" for reason, nodes in by_reason.items())
            log.warning(
                "rocfuse leaves these nodes to onnxruntime's CPU provider:%s", "".join(lines)
            )

    def _report_misfit(self, problem: Error) -> None:
        kind = "".join(x for x in problem.message if not x.isdigit())
        with self._lock:
            is_new = kind not in self._said
            self._said.add(kind)
        if is_new:
            log.warning(
                "rocfuse leaves runs like this one to onnxruntime's CPU provider: %s", problem
            )


def _has_the_same_ends(cut: onnx.ModelProto, graph: Graph) -> bool:
    """An input that nothing reads may have any type, and a cut leaves it out."""
    reads_all = len(cut.graph.input) == len(graph.inputs)
    return reads_all and names_of(cut.graph.output) == names_of(graph.model.graph.output)


def _require_passable(program: Program) -> None:
    """onnxruntime exchanges NumPy arrays, and only of NumPy's own types."""
    tensors = program.inputs | program.outputs
    if foreign := [name for name, x in tensors.items() if x.dtype.numpy.isbuiltin != 1]:
        raise NotImportable(_NOT_PASSED, culprits=dict.fromkeys(foreign, _NOT_PASSED))


def _blame(graph: Graph, part: Part, outputs: Sequence[str], problem: Error) -> dict[int, str]:
    """The nodes that keep a part from compiling, with reasons. If none is named, it is all."""
    numbers = graph.with_constants(part.nodes, outputs)
    culprits = problem.culprits if isinstance(problem, NotImportable) else {}
    made = {name for number in numbers for name in graph.nodes[number].output}
    blamed = {}
    for number in numbers:
        touched = [*graph.nodes[number].output, *(x for x in graph.reads[number] if x not in made)]
        if reasons := [culprits[name] for name in touched if name in culprits]:
            blamed[number] = reasons[0]
        elif problem.where == graph.label(number):
            blamed[number] = problem.message
    return blamed or dict.fromkeys(part.nodes or numbers, problem.message)
