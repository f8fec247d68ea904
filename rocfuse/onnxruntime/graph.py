"""A model's top-level nodes, and cutting some of them out as a model of their own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial

import onnx

from rocfuse.frontends.onnx.initializers import name_of, stored_in
from rocfuse.frontends.onnx.liveness import label_of, needs, reads_of
from rocfuse.support import isolation
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_FIRST_WITH_HIDDEN_INITIALIZERS = 4


class Graph:
    """Nodes go by their number in `nodes`, which has the live ones in an order that can run."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        self.stored = {name_of(x): x for x in stored_in(graph)}
        self.inputs = {x.name: x.type for x in graph.input if x.name not in self.stored}
        self.outputs = list(dict.fromkeys(x.name for x in graph.output))
        self.nodes = needs(graph, range(len(graph.output))).nodes
        self.reads = [sorted(reads_of(node) - {""}) for node in self.nodes]
        self.producer = {x: n for n, node in enumerate(self.nodes) for x in node.output if x}
        defined = self.stored.keys() | self.inputs.keys() | self.producer.keys()
        for name in sorted(set(self.outputs).union(*self.reads) - defined):
            raise Error(f"the model reads '{name}', which nothing defines")
        self.constants: set[int] = set()
        """The nodes that depend on no input. Each part that needs one gets a copy of it."""
        for number, node in enumerate(self.nodes):
            is_plain = not node.domain and not any(x.HasField("g") for x in node.attribute)
            is_fixed = all(map(self.is_constant, self.reads[number]))
            if is_plain and is_fixed and not node.op_type.startswith(_RANDOM):
                self.constants.add(number)

    def is_constant(self, name: str) -> bool:
        return name in self.stored or self.producer.get(name) in self.constants

    def label(self, number: int) -> str:
        return label_of(self.nodes[number])

    def sources(self, number: int) -> list[int]:
        return [self.producer[name] for name in self.reads[number] if name in self.producer]

    def never_copy(self, number: int) -> None:
        """Make a node, and each that follows from it, one that lies in a single part."""
        self.constants.discard(number)
        for later in sorted(n for n in self.constants if n > number):
            if not self.constants.issuperset(self.sources(later)):
                self.constants.discard(later)

    def with_constants(self, numbers: Collection[int], outputs: Iterable[str]) -> list[int]:
        def constant_sources(number: int) -> list[int]:
            return [n for n in self.sources(number) if n in self.constants]

        copied = (self.producer[x] for x in outputs if self.producer.get(x) in self.constants)
        return sorted(bottom_up([*numbers, *copied], constant_sources))

    def cut(self, numbers: Collection[int], outputs: Sequence[str]) -> onnx.ModelProto:
        """The nodes as a model. An input has no type if ONNX cannot infer one."""
        numbers = self.with_constants(numbers, outputs)
        nodes = [self.nodes[number] for number in numbers]
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys([*(name for n in numbers for name in self.reads[n]), *outputs])
        version = max(self.model.ir_version, _FIRST_WITH_HIDDEN_INITIALIZERS)
        part = onnx.ModelProto(
            ir_version=version, opset_import=self.model.opset_import, functions=self.model.functions
        )
        graph = part.graph
        graph.name = "part"
        graph.node.extend(nodes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for name in (name for name in read if name not in made):
            if isinstance(stored := self.stored.get(name), onnx.TensorProto):
                graph.initializer.append(stored)
            elif stored is not None:
                graph.sparse_initializer.append(stored)
            else:
                graph.input.add(name=name, type=self.type_of(name))
        return part

    def type_of(self, name: str) -> onnx.TypeProto | None:
        """None if ONNX cannot infer it."""
        if isinstance(stored := self.stored.get(name), onnx.TensorProto):
            return onnx.helper.make_tensor_type_proto(stored.data_type, stored.dims)
        return (self.inputs if name in self.inputs else self._inferred).get(name)

    @cached_property
    def _inferred(self) -> Mapping[str, onnx.TypeProto]:
        """The shapes that the file declares are left out: edited models often have stale ones."""
        model = self.cut(range(len(self.nodes)), [])
        try:  # ONNX's inference can crash on a damaged node
            found = onnx.GraphProto.FromString(isolation.attempt(partial(_infer, model)))
        except Error:
            return {}
        return {info.name: info.type for info in found.value_info}


def _infer(model: onnx.ModelProto) -> bytes:
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    return bytes(onnx.GraphProto(value_info=inferred).SerializeToString())
