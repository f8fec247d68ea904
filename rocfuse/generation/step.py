"""Rewriting an export as one step of generation, which takes new tokens and gives the next one.

The cache becomes state. The mask and the positions follow from its length, so they are no inputs.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from rocfuse.frontends.model import Model, open_onnx
from rocfuse.frontends.onnx.initializers import name_of, stored_in
from rocfuse.frontends.onnx.liveness import names_of, needs, reads_of
from rocfuse.frontends.onnx.loading import load_model
from rocfuse.generation.caches import narrow_caches
from rocfuse.generation.loop import NEW, NEXT, PAST, TOKENS
from rocfuse.generation.nodes import Nodes
from rocfuse.generation.sampling import Sampling
from rocfuse.support.errors import Error, reading

_GIVEN = ("input_ids", "attention_mask", "position_ids")
_CACHES = "past_key_values."
_OLDEST_OPSET = 13
_BY_ROW = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
_PRODUCTS = ("MatMul", "MatMulNBits")


@dataclass(frozen=True)
class StepModel:
    model: Model
    state: dict[str, str]


def step_model(path: Path, sampling: Sampling, dtype: str | None = None) -> StepModel:
    """The weights stay in the export's files."""
    model = open_onnx(path)
    with reading(path):
        proto = load_model(model)
        graph, add = proto.graph, Nodes(proto)
        stored = set(map(name_of, stored_in(graph)))
        inputs = {x.name: x for x in graph.input if x.name not in stored}
        state = {"present." + x.removeprefix(_CACHES): x for x in inputs if x.startswith(_CACHES)}
        _require_decoder(graph, add.opset, set(inputs), state)
        _keep_last_logits(graph, add, set(inputs))

        types = {name: x.type.tensor_type.elem_type for name, x in inputs.items()}
        caches = {name: _cache_shape(graph, inputs[name]) for name in state.values()}
        del graph.input[:], graph.output[:], graph.value_info[:]
        add.input(TOKENS, TensorProto.INT64, (1, NEW))
        for name, shape in caches.items():
            add.input(name, types[name], shape)
        if (growing := next((x for x, shape in caches.items() if PAST in shape), None)) is None:
            # Every cache slides, so one more must count the tokens.
            growing = add.input("rocfuse.seen", TensorProto.INT64, (1, 1, PAST))
            state[add("Concat", growing, add("Unsqueeze", TOKENS, [0]), axis=2)] = growing
        for name, value in _from_length(add, growing).items():
            if name in types:
                add("Cast", value, to=types[name], name=name)
        if dtype in ("f16", "bf16"):
            element = TensorProto.FLOAT16 if dtype == "f16" else TensorProto.BFLOAT16
            state = narrow_caches(graph, add, state, element)
        token = sampling.choose(add, add("Reshape", "logits", [1, -1]))
        for name in (add("Identity", token, name=NEXT), *state):
            add.output(name)
    return StepModel(replace(model, edited=proto.SerializeToString(deterministic=True)), state)


def _require_decoder(
    graph: onnx.GraphProto, opset: int, inputs: set[str], state: dict[str, str]
) -> None:
    outputs = names_of(graph.output)
    lacking = [f"input '{name}'" for name in _GIVEN[:1] if name not in inputs]
    lacking += [f"output '{name}'" for name in ("logits", *state) if name not in outputs]
    if not state:
        lacking.append(f"inputs '{_CACHES}*' (Optimum's task is text-generation-with-past)")
    if lacking:
        raise Error(f"the model has no {', and no '.join(lacking[:3])}")
    if others := sorted(inputs - {*_GIVEN, *state.values()}):
        raise Error(f"generating has no value for the model's inputs {str(others)[1:-1]}")
    if opset < _OLDEST_OPSET:
        raise Error(f"generating needs opset {_OLDEST_OPSET} or later, not {opset}")


def _cache_shape(graph: onnx.GraphProto, cache: onnx.ValueInfoProto) -> list[int | str]:
    """A sliding cache has the size of its window from the start."""
    shape = [x.dim_value or x.dim_param for x in cache.type.tensor_type.shape.dim]
    if len(shape) != 4:
        raise Error(f"input '{cache.name}' must be [batch, heads, length, size], not {shape}")
    readers = (node for node in graph.node if cache.name in node.input)
    numbers = {x.name: x.i for node in readers for x in node.attribute}
    slides = numbers.get("sliding_window_cache")
    return [1, shape[1], numbers.get("local_window_size", PAST) if slides else PAST, shape[3]]


def _from_length(add: Nodes, cache: str) -> dict[str, str]:
    """Values for the inputs that an export may have beside its caches."""
    past = add("Gather", add("Shape", cache), 2)
    total = add("Add", past, add("Gather", add("Shape", TOKENS), 1))
    shape = add("Concat", [1], add("Unsqueeze", total, [0]), axis=0)
    mask = add("ConstantOfShape", shape, value=numpy_helper.from_array(np.ones(1, np.int64)))
    return dict(zip(_GIVEN, (TOKENS, mask, add("Unsqueeze", add("Range", past, total, 1), [0]))))


def _keep_last_logits(graph: onnx.GraphProto, add: Nodes, inputs: set[str]) -> None:
    """Cut off the other positions before the last product, or else as near to it as is safe."""
    nodes, varying = needs(graph, range(len(graph.output))).nodes, set(inputs)
    uses = Counter(names_of(graph.output))
    for node in nodes:
        uses.update(read := reads_of(node))
        if read & varying:
            varying.update(filter(None, node.output))
    if "logits" not in (producers := {name: node for node in nodes for name in node.output}):
        raise Error("no node of the model computes its output 'logits'")
    name, is_past_product = "logits", False
    while not is_past_product:
        node = producers[name]
        operands = [x for x in node.input if x in varying]
        is_past_product = node.op_type in _PRODUCTS and operands == node.input[:1]
        is_by_row = is_past_product or (node.op_type in _BY_ROW and len(operands) == 1)
        if not is_by_row or uses[operands[0]] > 1 or operands[0] not in producers:
            break
        [name] = operands
    results = producers[name].output
    results[list(results).index(name)] = whole = "rocfuse.all_positions"
    add("Slice", whole, [-1], [2**62], [-2], name=name)
