"""Decoders as Optimum and onnxruntime-genai export them, with no options, against onnxruntime.

The large tests read every `optimum/*` and `genai/*` in the folder that ROCFUSE_TEST_MODELS names:

    optimum-cli export onnx -m MODEL --task text-generation-with-past optimum/NAME
    python -m onnxruntime_genai.models.builder -m MODEL -p int4 -e cuda -o genai/NAME
"""

from functools import cache

import numpy as np
import onnx
import pytest
from support.language_models import (
    EXPORTS,
    genai_layer,
    greedy_steps,
    optimum_layer,
    with_norms_apart,
)
from support.onnx_models import imported, normal, on_onnxruntime
from support.rewriting import Outcome

import rocfuse
from rocfuse.passes.simplify import Simplify
from rocfuse.types.extents.atoms import LARGEST

LAYERS = {"optimum": optimum_layer, "genai": genai_layer}
STYLES = pytest.mark.parametrize("style", LAYERS)


@cache
def compiled(style):
    model = LAYERS[style]()
    return model, rocfuse.compile(model, arch="gfx1151")


def assert_agree(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, strict=True)


@STYLES
@pytest.mark.parametrize("prompts", [[[3, 1, 4, 1, 5], [9, 2]], [[n % 32 for n in range(130)]]])
def test_a_prompt_and_its_next_tokens(style, prompts):
    model, program = compiled(style)
    for feed, wanted in greedy_steps(model, program.inputs, prompts, 2):
        assert_agree(program.run(feed, device="sim"), wanted)


@STYLES
def test_no_range_is_narrowed(style):
    symbols = compiled(style)[1].symbols
    assert {most for _, _, most in symbols.values()} == {LARGEST}
    assert symbols["past"][0] == 0 and symbols["new"][0] <= 1


@STYLES
def test_attention_is_one_causal_op_that_shares_its_key_heads(style):
    Simplify().run(module := imported(LAYERS[style]()))
    [attention] = Outcome(module, [], []).views("attention")
    assert attention["causal"]
    assert [x.shape[1] for x in attention.types[:3]] == [4, 2, 2]


def step(past, total, new=1):
    cache = {"past_key": normal(1, 2, past, 16), "past_value": -normal(1, 2, past, 16)}
    ids, mask = np.full((1, new), 7), np.ones((1, total), np.int64)
    return {"input_ids": ids, "attention_mask": mask, **cache}


@pytest.mark.parametrize(("past", "total", "new"), [(40, 6, 1), (40, 3, 3), (4, 7, 3)])
def test_the_same_program_takes_a_shared_buffer_or_a_chunk(past, total, new):
    (model, program), feed = compiled("genai"), step(past, total, new)
    assert_agree(program.run(feed, device="sim"), on_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("style", "feed", "named"),
    [
        ("genai", step(4, 9), "seqlens_k 8 is outside -1 to "),
        ("genai", step(4, 2, 3), "needs new <= total"),
        ("genai", step(256, 257), "index 256 "),
        ("optimum", step(4, 9) | {"position_ids": np.int64([[4]])}, "the inputs disagree"),
    ],
)
def test_lengths_that_do_not_fit_are_errors(style, feed, named):
    with pytest.raises(rocfuse.Error, match=named):
        compiled(style)[1].run(feed, device="sim")


@pytest.mark.large
@pytest.mark.parametrize("path", EXPORTS, ids=lambda x: "-".join(x.parts[-3:-1]))
def test_a_real_export_gives_onnxruntimes_tokens(path):
    program, model = rocfuse.compile(path, arch="gfx1151"), with_norms_apart(onnx.load(path))
    # onnxruntime takes no padding with a sliding cache, so that gets a prompt past its window.
    slides = any(x.name == "sliding_window_cache" for y in model.graph.node for x in y.attribute)
    prompts = [[*range(500, 511)]] if slides else [[504, 3575, 282], [1780]]
    for feed, (wanted, *_) in greedy_steps(model, program.inputs, prompts, 2):
        is_token = feed["attention_mask"][:, -wanted.shape[1] :] == 1
        ours, theirs = program.run(feed, device="sim")[0][is_token], wanted[is_token]
        share = 1e-4 if wanted.dtype == np.float32 else 1e-2
        np.testing.assert_array_equal(ours.argmax(-1), theirs.argmax(-1))
        np.testing.assert_allclose(ours, theirs, atol=share * float(np.abs(theirs).max()))
