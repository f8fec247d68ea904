"""ONNX's Attention, ONNX Runtime's two ops and hip-ep's twins of those, against onnxruntime."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto
from support.graphs import main_graph
from support.onnx_models import (
    imported,
    model_of,
    node,
    on_onnxruntime,
    on_reference,
    on_simulator,
    op_names,
)

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.passes.simplify import Simplify
from rocfuse.types.datatypes import TensorType

pytestmark = pytest.mark.sweep

MHA, GQA, ROPE = "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"
HIP = {MHA: "hip.multi_head_attention", GQA: "hip.gqa", ROPE: "hip.rope"}
SLOTS = {
    "Attention": "q k v mask past_k past_v lengths",
    MHA: "q k v bias padding attention_bias past_k past_v past_length beams",
    GQA: "q k v past_k past_v seqlens total cos sin positions attention_bias head_sink"
    " k_scale v_scale q_norm k_norm counts",
    ROPE: "x at cos sin",
}
OUTPUTS = "y present_k present_v"
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def tokens(queries, keys=None, batch=2, shared=4):
    """Four heads of 8."""
    k, v = (normal(batch, keys or queries, shared * 8) for _ in "kv")
    return {"q": normal(batch, queries, 32), "k": k, "v": v}


def past(length, batch=2, heads=4, size=8):
    return {name: normal(batch, heads, length, size) for name in ("past_k", "past_v")}


def wide(queries, batch=2):
    """Four heads of 16 on two, as onnxruntime rotates no smaller ones."""
    return {name: normal(batch, queries, width) for name, width in zip("qkv", (64, 32, 32))}


def tables(pairs, positions=12):
    angles = 3 * normal(positions, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def lengths(totals, capacity):
    return {"seqlens": np.int32(totals) - 1, "total": np.array(capacity, np.int32)}


def hiding_row_1(keys):
    bias = normal(2, 1, 3, keys)
    bias[:, :, 1] = -np.inf
    return bias


def ordered(op_type, inputs):
    return {name: inputs[name] for name in SLOTS[op_type].split() if name in inputs}


def onnx_model(op_type, inputs, attributes, outputs=OUTPUTS, constant=("total",), opset=24):
    """The model, and the inputs that are left to feed it."""
    names = " ".join(n if n in inputs else "_" for n in SLOTS[op_type].split()).rstrip("_ ")
    domain = "" if op_type == "Attention" else "com.microsoft"
    fed = {name: x for name, x in ordered(op_type, inputs).items() if name not in constant}
    stored = {name: x for name, x in inputs.items() if name in constant}
    call = node(op_type, names, outputs, domain=domain, **attributes)
    return model_of([call], fed, outputs, stored, opset), fed


def hip_text(op_type, inputs, attributes, results):
    """As hip-ep prints it: with nothing to show which optional inputs are left out."""

    def spelled(name, x):
        if name == "causal":
            return f"no_causal = {str(not x).lower()}"
        return (
            f'{name} = "{x}"'
            if isinstance(x, str)
            else f"{name} = {x}" + " : f32" * (type(x) is float)
        )

    types = {f"%{name}": str(TensorType.of(x)) for name, x in ordered(op_type, inputs).items()}
    outs = {f"%out{n}": str(TensorType.of(x)) for n, x in enumerate(results)}
    ins, destinations = (f"{', '.join(x)} : {', '.join(x.values())}" for x in (types, outs))
    returned = ", ".join(outs.values())
    return f"""
    func.func @main_graph(%ctx: !hip.context, {", ".join(map(": ".join, types.items()))})
        -> ({returned}) {{
      {" ".join(f"{name} = tensor.empty() : {tensor}" for name, tensor in outs.items())}
      %r:{len(outs)} = {HIP[op_type]}(%ctx) ins({ins}) outs({destinations})
          {{{", ".join(spelled(*item) for item in attributes.items())}}} : {returned}
      return {", ".join(f"%r#{n}" for n in range(len(outs)))} : {returned}
    }}"""


def on_hip_reference(text, inputs):
    module = parse(text, "attention.mlir", mlir.new_context())
    return evaluate(main_graph(module), list(inputs.values()))


def assert_agree(found, wanted):
    for mine, theirs in zip(found, wanted, strict=True):
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=5e-6)


FOUR, GROUPED = {"num_heads": 4}, {"num_heads": 4, "kv_num_heads": 2}
CAUSAL = {**FOUR, "unidirectional": 1}
ROTARY = GROUPED | {"do_rotary": 1}
STEP = tokens(1, shared=2) | past(9, heads=2) | lengths([7, 2], 7)
WIDE_STEP = wide(1) | past(9, 2, 2, 16) | lengths([7, 2], 7) | tables(8)
CHUNK = tokens(3, batch=1, shared=2) | past(4, 1, 2) | lengths([7], 7)
PADDING = np.int32([[1, 1, 0, 2, 0], [0, 0, 0, 0, 0]])

# fmt: off
CASES = {
    "cross": (MHA, tokens(3, 5) | {"v": normal(2, 5, 12)}, FOUR | {"scale": 0.7}),
    "biased": (MHA, tokens(3, 5) | {"bias": normal(96), "attention_bias": normal(1, 4, 3, 5)},
               FOUR),
    "lengths": (MHA, tokens(3, 5) | {"padding": np.int32([2, 5])}, FOUR),
    "padded": (MHA, tokens(5) | {"padding": PADDING}, CAUSAL | {"mask_filter_value": -2.0}),
    "padded by query": (MHA, tokens(3, 5) | {"padding": np.int32(normal(2, 3, 5) > -1)}, FOUR),
    "past": (MHA, tokens(3) | past(4), CAUSAL),
    "one query": (MHA, tokens(1) | past(4) | {"attention_bias": normal(2, 1, 1, 5)}, CAUSAL),
    "offsets": (MHA, tokens(3) | {"padding": np.int32([3, 2, 0, 3, 6, 0, 3, 6])}, FOUR),
    "fixed cache": (MHA, tokens(3) | past(7) | {"past_length": np.int32([2]), "padding": PADDING},
                    CAUSAL | {"mask_filter_value": -2.0}),
    "beams": (MHA, tokens(1) | past(4) | {"past_length": np.int32([2]),
                                          "beams": np.int32([[[1, 0, 9, 9], [0, 0, 9, 9]]])}, FOUR),
    "a large head": (MHA, {name: normal(1, 3, 300) for name in "qkv"}, CAUSAL | {"num_heads": 1}),
    "a hidden row": (MHA, tokens(3) | {"attention_bias": hiding_row_1(3)}, FOUR),

    "prompt": (GQA, tokens(5, shared=2) | lengths([5, 5], 5), GROUPED | {"scale": 0.7}),
    "ragged prompt": (GQA, tokens(5, shared=2) | lengths([2, 5], 5), GROUPED),
    "both ways": (GQA, tokens(5, shared=2) | lengths([2, 5], 5), GROUPED | {"causal": 0}),
    "packed": (GQA, {"q": normal(2, 1, 64)} | past(4, heads=2) | lengths([5, 5], 5), GROUPED),
    "ragged cache": (GQA, tokens(1, shared=2) | past(9, heads=2) | lengths([7, 2], 7), GROUPED),
    "a fixed total": (GQA, STEP | lengths([7, 2], 2), GROUPED),
    "chunk": (GQA, tokens(3, batch=1, shared=2) | past(9, 1, 2) | lengths([7], 7)
              | {"attention_bias": normal(1, 4, 3, 7)}, GROUPED),
    "cached prompt": (GQA, tokens(3, shared=2) | past(9, heads=2) | lengths([3, 1], 3), GROUPED),
    "a zeroed row": (GQA, tokens(3, shared=2) | lengths([3, 3], 3)
                     | {"attention_bias": hiding_row_1(3)}, GROUPED),
    "rotary prompt": (GQA, wide(5) | lengths([2, 5], 5) | tables(8), ROTARY),
    "rotary step": (GQA, WIDE_STEP, ROTARY | {"rotary_interleaved": 1}),
    "rotary chunk": (GQA, wide(3, 1) | past(4, 1, 2, 16) | lengths([7], 7) | tables(8), ROTARY),
    "partly rotary": (GQA, {"q": normal(2, 1, 256)} | past(4, 2, 2, 32) | lengths([5, 3], 5)
                      | tables(8), ROTARY),
    "positions": (GQA, WIDE_STEP | {"positions": np.int64([[8], [3]])}, ROTARY),
    "positions of a prompt": (GQA, wide(3) | lengths([3, 3], 3) | tables(8)
                              | {"positions": np.int64([[2, 0, 7], [1, 1, 5]])}, ROTARY),
    "window": (GQA, STEP, GROUPED | {"local_window_size": 3}),
    "windowed chunk": (GQA, CHUNK, GROUPED | {"local_window_size": 2}),
    "softcap": (GQA, CHUNK | {"attention_bias": normal(1, 4, 3, 7)}, GROUPED | {"softcap": 1.5}),
    "smooth": (GQA, STEP, GROUPED | {"smooth_softmax": 1}),
    "sinks": (GQA, CHUNK | {"head_sink": normal(4)}, GROUPED | {"local_window_size": 4}),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_both_spellings_agree_with_onnxruntime(case):
    op_type, inputs, attributes = CASES[case]
    model, fed = onnx_model(op_type, inputs, attributes)
    wanted = on_onnxruntime(model, fed)
    assert_agree(on_reference(model, fed), wanted)
    assert_agree(on_reference(*onnx_model(op_type, inputs, attributes, constant=inputs)), wanted)
    baked = onnx_model(op_type, inputs, attributes, constant=("total", "seqlens", "padding"))
    assert_agree(on_reference(*baked), wanted)
    text = hip_text(op_type, inputs, attributes, wanted)
    assert_agree(on_hip_reference(text, ordered(op_type, inputs)), wanted)


@pytest.mark.parametrize(
    ("case", "arch", "row"),
    [
        ("past", "gfx942", None),
        ("beams", "gfx942", None),
        ("ragged cache", "gfx1151", None),
        ("chunk", "gfx1201", None),
        ("rotary step", "gfx942", None),
        ("a hidden row", "gfx950", np.nan),
        ("a zeroed row", "gfx90a", 0),
    ],
)
def test_hip_ops_compile(case, arch, row):
    op_type, inputs, attributes = CASES[case]
    wanted = on_onnxruntime(*onnx_model(op_type, inputs, attributes))
    program = rocfuse.compile(hip_text(op_type, inputs, attributes, wanted), arch=arch)
    kinds = [kernel["kind"] for kernel in program.report()["kernels"].values()]
    assert kinds.count("attention") == 1
    found = program.run(list(ordered(op_type, inputs).values()), device="sim")
    assert_agree(found, wanted)
    if row is not None:
        np.testing.assert_array_equal(found[0][:, 1], row)


def test_a_config_on_a_hip_op_reaches_its_kernel():
    inputs, config = tokens(3), "attn:mPerBlockG0=16,nPerBlockG0=64,numWaves=1"
    text = hip_text(MHA, inputs, FOUR | {"perf_config": config}, [inputs["q"]])
    [kernel] = rocfuse.compile(text).report()["kernels"].values()
    assert "nPerBlockG0=64" in kernel["perf_config"]


def test_a_row_of_nothing_but_padding_is_as_if_it_had_none():
    inputs = tokens(3, 5)
    [plain] = on_reference(*onnx_model(MHA, inputs, FOUR, "y"))
    [padded] = on_simulator(*onnx_model(MHA, inputs | {"padding": PADDING}, FOUR, "y"))
    np.testing.assert_allclose(padded[1], plain[1], atol=3e-3)  # -10000 leaves a score 10 bits


@pytest.mark.parametrize(
    ("opset", "mask", "shown"),
    [(23, normal(3, 1), 5), (24, normal(3, 1), 1), (24, np.ones((3, 2), np.uint8), 2)],
)
def test_a_short_mask_hides_the_other_keys_unless_it_broadcasts(opset, mask, shown):
    inputs = {"q": normal(1, 2, 3, 4), "k": normal(1, 2, 5, 4), "v": normal(1, 2, 5, 4)}
    fewer = inputs | {name: inputs[name][:, :, :shown] for name in "kv"}
    found = on_reference(*onnx_model("Attention", inputs | {"mask": mask}, {}, "y", opset=opset))
    assert_agree(found, on_onnxruntime(*onnx_model("Attention", fewer, {}, "y")))


def test_other_layouts_of_keys_and_values():
    inputs = tokens(5)
    [wanted] = on_onnxruntime(*onnx_model(MHA, inputs, FOUR, "y"))
    q, k, v = (x.reshape(2, 5, 4, 8) for x in inputs.values())
    split = inputs | {"k": k.swapaxes(1, 2), "v": v.swapaxes(1, 2)}
    for layout in (
        split,
        {"q": inputs["q"], "k": np.stack([k, v], 3)},
        {"q": np.stack([q, k, v], 3)},
    ):
        assert_agree(on_hip_reference(hip_text(MHA, layout, FOUR, [wanted]), layout), [wanted])
    # hip-ep's cross-attention, whose seqlens_k is the length itself.
    cross = split | {"q": inputs["q"][:, :2]} | lengths([6], 5)
    results = [wanted[:, :2], split["k"], split["v"]]
    text = hip_text(GQA, cross, FOUR | {"kv_num_heads": 4, "causal": 0}, results)
    assert_agree(on_hip_reference(text, cross), results)


def test_the_unused_rows_of_a_cache_may_hold_nan():
    op_type, inputs, attributes = CASES["ragged cache"]
    spoiled = {name: inputs[name].copy() for name in ("past_k", "past_v")}
    for x in spoiled.values():
        x[0, :, 6:] = x[1, :, 1:] = np.nan
    found = on_simulator(*onnx_model(op_type, inputs | spoiled, attributes))
    assert_agree(found, on_onnxruntime(*onnx_model(op_type, inputs, attributes)))


@pytest.mark.parametrize("qk_output", [1, 2])
@pytest.mark.parametrize("softcap", [0.0, 1.5])
@pytest.mark.parametrize("inputs", [STEP, CHUNK | {"attention_bias": normal(1, 4, 3, 7)}])
def test_grouped_scores_and_weights_as_a_result(inputs, softcap, qk_output):
    attributes = GROUPED | {"qk_output": qk_output, "softcap": softcap}
    model, fed = onnx_model(GQA, inputs, attributes, f"{OUTPUTS} qk")
    wanted = on_onnxruntime(model, fed)
    assert_agree(on_reference(model, fed), wanted)
    text = hip_text(GQA, inputs, attributes, wanted)
    assert_agree(on_hip_reference(text, ordered(GQA, inputs)), wanted)


def test_heads_are_normalized_before_they_are_rotated():
    """onnxruntime has this only on GPUs, so it is given what the norms make."""
    weights, normalized = {"q_norm": normal(16), "k_norm": normal(16)}, {}
    for name, epsilon in (("q", 0.5), ("k", 0.25)):
        x = WIDE_STEP[name].reshape(2, 1, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights[f"{name}_norm"]
        normalized[name] = x.reshape(2, 1, -1)
    attributes = ROTARY | {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    found = on_reference(*onnx_model(GQA, WIDE_STEP | weights, attributes))
    assert_agree(found, on_onnxruntime(*onnx_model(GQA, WIDE_STEP | normalized, ROTARY)))


def test_chunks_that_are_padded_on_the_right():
    totals, counts = [6, 3], [3, 1]
    inputs = wide(3) | past(9, 2, 2, 16) | lengths(totals, 9) | tables(8)
    model, fed = onnx_model(GQA, inputs | {"counts": np.int32(counts)}, ROTARY)

    def specified(y, k, v):
        ends = zip(y, k, v, counts, totals)
        return [x for y, k, v, n, total in ends for x in (y[:n], k[:, :total], v[:, :total])]

    assert_agree(specified(*on_reference(model, fed)), specified(*on_onnxruntime(model, fed)))


@pytest.mark.parametrize(
    ("capacity", "new", "total", "resident"),
    [(4, 2, 2, 2), (4, 7, 7, 4), (4, 1, 9, 4), (6, 1, 7, 4), (6, 3, 11, 5)],
)
def test_a_cache_that_slides(capacity, new, total, resident):
    inputs = wide(new, 1) | past(capacity, 1, 2, 16) | lengths([total], total) | tables(8)
    attributes = ROTARY | {"local_window_size": 4, "sliding_window_cache": 1}
    model, fed = onnx_model(GQA, inputs | {"attention_bias": normal(1, 4, new, total)}, attributes)
    (y, *present), (wanted, *theirs) = on_reference(model, fed), on_onnxruntime(model, fed)
    assert [x.shape for x in present] == [x.shape for x in theirs]
    assert_agree([y], [wanted])
    assert_agree(*([x[:, :, :resident] for x in side] for side in (present, theirs)))


def test_a_total_length_that_is_an_input_sizes_the_cache():
    model, fed = onnx_model(GQA, CHUNK, GROUPED, constant=())
    assert_agree(on_simulator(model, fed), on_onnxruntime(model, fed))


TOKENS, HEADED, PLACES = normal(2, 3, 32), normal(2, 4, 3, 8), np.int64([[2, 0, 7], [1, 1, 11]])
ANGLES = {"cos": normal(2, 3, 2), "sin": normal(2, 3, 2)}
PARTLY = {"num_heads": 4, "rotary_embedding_dim": 4}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("domain", "inputs", "attributes"),
    [
        ("com.microsoft", {"x": TOKENS, "at": PLACES} | tables(4), {}),
        ("com.microsoft", {"x": TOKENS, "at": np.int64([5])} | tables(2), PARTLY),
        ("com.microsoft", {"x": HEADED, "at": np.int64([5])} | tables(4), {}),
        ("com.microsoft", {"x": HEADED, "at": PLACES} | tables(2), PARTLY),
        ("", {"x": TOKENS} | tables(4) | {"at": PLACES}, FOUR),
        ("", {"x": HEADED} | tables(2) | {"at": PLACES}, PARTLY),
        ("", {"x": TOKENS} | ANGLES, PARTLY),
    ],
)
def test_rotary_embedding(domain, inputs, attributes, interleaved):
    attributes = attributes | {"interleaved": interleaved}
    call = node("RotaryEmbedding", " ".join(inputs), domain=domain, **attributes)
    model = model_of([call], inputs, opset=23)
    wanted = on_onnxruntime(model, inputs)
    assert_agree(on_reference(model, inputs), wanted)
    text = hip_text(ROPE, inputs, {"num_heads": 0, "rotary_embedding_dim": 0} | attributes, wanted)
    assert_agree(on_hip_reference(text, ordered(ROPE, inputs)), wanted)


PROMPT = CASES["prompt"][1]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "named"),
    [
        *(
            (GQA, PROMPT, GROUPED | {name: x}, f"{name} = {x}")
            for name, x in {
                "qk_output": 3,
                "k_quant_type": "PER_TENSOR",
                "v_quant_type": "PER_CHANNEL",
            }.items()
        ),
        (GQA, PROMPT, ROTARY, "needs cosines and sines"),
        (GQA, PROMPT | tables(5), ROTARY, "cannot rotate 10 features of a head of 8"),
        (GQA, PROMPT, GROUPED | {"local_window_size": 2, "causal": 0}, "is not causal"),
        (GQA, PROMPT, GROUPED | {"num_heads": 5}, "into 5 heads"),
        (GQA, PROMPT | tokens(5, 3, shared=2), GROUPED, "fewer new keys than queries"),
        (MHA, tokens(3, 5), CAUSAL, "unidirectional with more new keys"),
        (MHA, tokens(3) | {"padding": np.zeros(5, np.int32)}, FOUR, "needs 2 lengths"),
        (MHA, tokens(3) | {"bias": normal(95)}, FOUR, "a bias of 96"),
    ],
)
def test_other_options_are_refused_by_name(op_type, inputs, attributes, named):
    results = [inputs["q"], normal(2, 2, 5, 8), normal(2, 2, 5, 8)]
    text, (model, _) = (
        hip_text(op_type, inputs, attributes, results),
        onnx_model(op_type, inputs, attributes),
    )
    for source in (text, model):
        with pytest.raises(rocfuse.Error, match=named):
            rocfuse.compile(source)


def test_the_scores_as_a_result():
    inputs = tokens(3) | past(2) | {"padding": PADDING, "attention_bias": normal(1, 4, 3, 5)}
    model, fed = onnx_model(MHA, inputs, CAUSAL, f"{OUTPUTS} qk")
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    wanted = on_onnxruntime(model, fed)
    text = hip_text(MHA, inputs, CAUSAL, wanted)
    for found in (on_simulator(model, fed), on_hip_reference(text, fed)):
        np.testing.assert_allclose(found[3], wanted[3], rtol=1e-6, atol=5e-6)
        np.testing.assert_allclose(found[0], wanted[0], atol=3e-3)  # -10000 leaves 10 bits


def test_wrong_result_types_are_refused():
    inputs, present = tokens(3), normal(2, 4, 3, 8)
    with pytest.raises(rocfuse.Error, match="its inputs give tensor<2x3x32xf32>"):
        rocfuse.compile(hip_text(MHA, inputs, FOUR, [present]))


HEADS = {"q_num_heads": 4, "kv_num_heads": 2}


def test_onnx_attention_is_one_op_and_zeroes_a_hidden_row():
    inputs = tokens(3, shared=2) | past(4, heads=2) | {"mask": hiding_row_1(7) > -1}
    model, fed = onnx_model("Attention", inputs, HEADS | {"is_causal": 1})
    text = print_module(imported(model))
    assert "causal = true, diagonal = 4" in text and "softmax" not in text
    found = on_simulator(model, fed)
    assert_agree(found, on_onnxruntime(model, fed))
    assert not found[0][:, 1].any() and found[0].any()


@pytest.mark.parametrize(
    ("attributes", "outputs"), [({"softcap": 2.0}, "y"), ({}, f"{OUTPUTS} scores")]
)
def test_onnx_attention_that_needs_its_scores_is_spelled_out(attributes, outputs):
    model, fed = onnx_model("Attention", tokens(3, shared=2), HEADS | attributes, outputs)
    assert "rocfuse.attention" not in op_names(imported(model))
    assert_agree(on_reference(model, fed), on_onnxruntime(model, fed))


@pytest.mark.parametrize(("diagonal", "is_causal"), [(2, True), (None, False)])
def test_an_initializer_is_baked_only_if_it_is_a_causal_mask(diagonal, is_causal):
    shown = normal(40, 40) > 0 if diagonal is None else np.tri(40, 40, diagonal, dtype=bool)
    inputs = tokens(40, shared=2) | {"mask": np.where(shown, 0, -np.inf).astype(np.float32)}
    module = imported(onnx_model("Attention", inputs, HEADS, "y", constant=("mask",))[0])
    Simplify().run(module)
    text = print_module(module)
    assert ("causal = true" in text, 'source_name = "mask"' in text) == (is_causal, not is_causal)


@pytest.mark.large
@pytest.mark.parametrize("case", CASES)
def test_inputs_of_any_shape_and_type_are_read_or_refused(case):
    op_type, inputs, attributes = CASES[case]
    results, rng = (
        on_onnxruntime(*onnx_model(op_type, inputs, attributes)),
        np.random.default_rng(0),
    )
    refusals = 0
    for name, x in inputs.items():
        axes = [np.take(x, range(rng.integers(2)), n) for n in range(x.ndim)]
        for other in (*axes, x[None], x.ravel(), x.flat[0], x > 0, x.astype(np.float64)):
            changed = inputs | {name: np.asarray(other)}
            text = hip_text(op_type, changed, attributes, results)
            for read in (
                partial(on_hip_reference, text, ordered(op_type, changed)),
                partial(imported, onnx_model(op_type, changed, attributes)[0]),
            ):
                try:
                    read()
                except rocfuse.Error:
                    refusals += 1
    assert refusals >= 2 * len(inputs)
