"""Keeping an export's f32 caches in a 16-bit type.

`dtype` alone leaves state as wide as the model declares it, and attention would read all of that.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from rocfuse.frontends.onnx.liveness import reads_of
from rocfuse.generation.nodes import Nodes

_WRITERS = {"Concat": slice(1), "GroupQueryAttention": slice(3, 5)}
"""The inputs of each op that are caches."""


def narrow_caches(
    graph: onnx.GraphProto, add: Nodes, state: Mapping[str, str], element: int
) -> dict[str, str]:
    """Retype the inputs, and give the new `state`. A cache that is used otherwise stays f32."""
    nodes, renamed = list(graph.node), dict[str, str]()
    types = {x.name: x.type.tensor_type for x in graph.input}
    readers: dict[str, int] = dict.fromkeys(state.values(), 0)
    for node in nodes:
        for name in reads_of(node) & readers.keys():
            readers[name] += node.op_type != "Shape"
    wide = {x for x, n in readers.items() if n == 1 and types[x].elem_type == TensorProto.FLOAT}

    for node in (x for x in nodes if x.op_type in _WRITERS):
        pasts = [state[x] for x in node.output if x in state]
        if pasts != node.input[_WRITERS[node.op_type]] or not wide.issuperset(pasts):
            continue
        if node.op_type == "Concat":  # GroupQueryAttention rounds its own new rows
            node.input[1:] = [add("Cast", x, to=element) for x in node.input[1:]]
        for number, name in enumerate(node.output):
            if name in state:
                types[state[name]].elem_type = element
                node.output[number] = renamed[name] = f"rocfuse.narrow.{name}"
                add("Cast", renamed[name], to=TensorProto.FLOAT, name=name)
    return {renamed.get(present, present): past for present, past in state.items()}
