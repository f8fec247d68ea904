"""One decoder layer as each usual exporter writes it, and generating with any such model."""

import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from support.onnx_models import node, normal, onnxruntime_session

from rocfuse.types.extents.symbolic import bounds

# The padding mask is gathered from its flat form, and the key heads are repeated.
_OPTIMUM = """
<ir_version: 10, opset_import: ["" : 18]>
optimum (int64[batch, new] input_ids, int64[batch, total] attention_mask,
         int64[batch, new] position_ids, float[batch, 2, past, 16] past_key,
         float[batch, 2, past, 16] past_value)
    => (float[batch, new, 32] logits, float[batch, 2, total, 16] present_key,
        float[batch, 2, total, 16] present_value)
    <int64 zero = {0}, int64 one = {1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2},
     int64[1] at8 = {8}, int64[1] at16 = {16}, int64[1] last = {-1}, int64[3] rows = {0, 1, 3},
     int64[3] items = {1, 2, 3}, int64[4] heads = {0, 0, -1, 16}, int64[3] joined = {0, 0, 64},
     int64[4] repeated = {0, 4, -1, 16}, int64[5] twice = {1, 1, 2, 1, 1}, float nothing = {0},
     float root = {0.5}> {
  x = Gather(words, input_ids)
  sizes = Shape(input_ids)  batch = Gather(sizes, zero)  new = Gather(sizes, one)
  cached = Shape<start = 2, end = 3>(past_key)  past = Squeeze(cached)  total = Add(past, new)

  places = Range(past, total, one)  queries = Unsqueeze(places, rows)
  keys = Range(zero, total, one)  earlier = LessOrEqual(keys, queries)
  numbers = Range(zero, batch, one)  item = Unsqueeze(numbers, items)
  padding = Cast<to = 9>(attention_mask)  width = Shape<start = 1>(padding)
  first = Mul(item, width)  flat_places = Add(keys, first)  flat = Reshape(padding, last)
  unpadded = Gather(flat, flat_places)  shown = And(earlier, unpadded)
  bias = Where(shown, nothing, hidden)

  positions = Cast<to = 1>(position_ids)  column = Unsqueeze(positions, last)
  halves = Mul(column, frequencies)  both = Concat<axis = -1>(halves, halves)
  angles = Unsqueeze(both, at1)  cos = Cos(angles)  sin = Sin(angles)
  PROJECT(q) PROJECT(k) PROJECT(v) ROTATE(q) ROTATE(k)
  present_key = Concat<axis = -2>(past_key, k_turned)
  present_value = Concat<axis = -2>(past_value, v)
  REPEAT(key) REPEAT(value)

  columns = Transpose<perm = [0, 1, 3, 2]>(key)  a = Mul(q_turned, root)  b = Mul(columns, root)
  products = MatMul(a, b)  scores = Add(products, bias)  weights = Softmax<axis = -1>(scores)
  is_nan = IsNaN(weights)  safe = Where(is_nan, nothing, weights)  y = MatMul(safe, value)
  tokens = Transpose<perm = [0, 2, 1, 3]>(y)  features = Reshape(tokens, joined)
  logits = MatMul(features, out)
}"""
_STEPS = {
    "PROJECT": """@_flat = MatMul(x, w@)  @_split = Reshape(@_flat, heads)
        @ = Transpose<perm = [0, 2, 1, 3]>(@_split)""",
    "ROTATE": """@_low = Slice(@, at0, at8, last)  @_high = Slice(@, at8, at16, last)
        @_minus = Neg(@_high)  @_swapped = Concat<axis = -1>(@_minus, @_low)
        @_cos = Mul(@, cos)  @_sin = Mul(@_swapped, sin)  @_turned = Add(@_cos, @_sin)""",
    "REPEAT": """@_once = Unsqueeze(present_@, at2)  @_twice = Expand(@_once, twice)
        @ = Reshape(@_twice, repeated)""",
}

# The lengths come from the mask, and the head size of the past is left open.
_GENAI = """
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
genai (int64[batch, new] input_ids, int64[batch, total] attention_mask,
       float[batch, 2, past, size] past_key, float[batch, 2, past, size] past_value)
    => (float[batch, new, 32] logits, float[batch, 2, total, size] present_key,
        float[batch, 2, total, size] present_value)
    <int64 one = {1}, int64[1] at1 = {1}> {
  counts = ReduceSum<keepdims = 0>(attention_mask, at1)  lasts = Sub(counts, at1)
  seqlens = Cast<to = 6>(lasts)
  sizes = Shape(attention_mask)  width = Gather(sizes, one)  total = Cast<to = 6>(width)
  x = Gather(words, input_ids)  packed = MatMul(x, wqkv)
  y, present_key, present_value = com.microsoft.GroupQueryAttention
      <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
      (packed, , , past_key, past_value, seqlens, total, cos, sin)
  logits = MatMul(y, out)
}"""


def _with_weights(text, **weights):
    model = onnx.parser.parse_model(text)
    weights |= {"words": normal(32, 24), "out": normal(64, 32) / 8}
    for name, x in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(x), name))
    return model


_FREQUENCIES = 100.0 ** -(np.arange(8) / 8)


def optimum_layer():
    text = _OPTIMUM
    for step, nodes in _STEPS.items():
        for name in ("q", "k", "v", "key", "value"):
            text = text.replace(f"{step}({name})", nodes.replace("@", name))
    wq, wk, wv = np.split(normal(24, 128) / 5, [64, 96], 1)
    model = _with_weights(text, wq=wq, wk=wk, wv=wv, frequencies=_FREQUENCIES, hidden=-np.inf)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past + new"
    return model


def genai_layer(positions=256):
    angles = np.arange(positions)[:, None] * _FREQUENCIES
    return _with_weights(_GENAI, wqkv=normal(24, 128) / 5, cos=np.cos(angles), sin=np.sin(angles))


def greedy_steps(model, inputs, prompts, count):
    """The inputs and onnxruntime's outputs for a batch of prompts, and for the tokens that follow.

    `inputs` has a Program's input types. A model that takes positions is padded on the left.
    """
    session, longest = onnxruntime_session(model), max(map(len, prompts))
    side = -1 if "position_ids" in inputs else 1
    pads = [(0, longest - len(x))[::side] for x in prompts]
    ids = np.array([np.pad(x, pad) for x, pad in zip(prompts, pads)])
    mask = np.array([np.pad(np.ones_like(x), pad) for x, pad in zip(prompts, pads)])
    last = [longest - 1 - after for _, after in pads]
    # A cache starts at its least length: empty, or as long as its window if it slides.
    past = {
        name: np.zeros((len(ids), *(bounds(n)[0] for n in x.shape[1:])), x.dtype.numpy)
        for name, x in inputs.items()
        if name.startswith("past")
    }
    names = [x.name.replace("present", "past_key_values") for x in session.get_outputs()[1:]]
    names = names if set(names) == set(past) else list(past)
    for _ in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feed = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **past}
        feed = {name: feed[name] for name in inputs}
        outputs = session.run(None, feed)
        yield feed, outputs
        ids, last = outputs[0][range(len(ids)), last].argmax(-1)[:, None], 0
        mask, past = np.c_[mask, np.ones_like(ids)], dict(zip(names, outputs[1:]))


def with_norms_apart(model):
    """On a CPU, onnxruntime does not normalise the heads inside GroupQueryAttention."""
    sizes, nodes = {x.name: x.dims[-1] for x in model.graph.initializer if x.dims}, []
    for call in model.graph.node:
        if call.op_type == "GroupQueryAttention" and any(call.input[14:]):
            [epsilon] = (x.f for x in call.attribute if x.name == "qk_norm_epsilon")
            for n, (x, weight) in enumerate(zip(call.input[:2], call.input[14:])):
                shapes = {f"{x}/heads": [0, 0, -1, sizes[weight]], f"{x}/flat": [0, 0, -1]}
                for name, shape in shapes.items():
                    model.graph.initializer.append(numpy_helper.from_array(np.int64(shape), name))
                nodes += [
                    node("Reshape", f"{x} {x}/heads", f"{x}/a"),
                    node(
                        "SimplifiedLayerNormalization", f"{x}/a {weight}", f"{x}/b", epsilon=epsilon
                    ),
                    node("Reshape", f"{x}/b {x}/flat", f"{x}/c"),
                ]
                call.input[n] = f"{x}/c"
            del call.input[12:]
        nodes.append(call)
    graph = model.graph
    parts = nodes, graph.name, graph.input, graph.output, graph.initializer
    return onnx.helper.make_model(
        onnx.helper.make_graph(*parts),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )


FOLDER = Path(os.environ.get("ROCFUSE_TEST_MODELS", "models"))
EXPORTS = sorted(x for style in ("genai", "optimum") for x in FOLDER.glob(f"{style}/*/model.onnx"))
