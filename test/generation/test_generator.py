"""Generating with a model of one layer, as each exporter writes it."""

import copy
import json
import os
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.language_models import greedy_steps
from support.model_folders import VOCABULARY, greedy_tokens, layer, write_folder
from support.stateful import KernelGpu

from rocfuse import Error
from rocfuse.generation import Generator, Sampling
from rocfuse.generation.loop import TokenLoop
from rocfuse.generation.step import step_model
from rocfuse.tools.main import main
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.slow

ARCH = "gfx942"


@pytest.fixture(scope="module", autouse=True)
def _short_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rocfuse.generation.generator.CHUNK", 4)
        yield


@pytest.fixture(scope="module")
def genai(tmp_path_factory):
    return Generator(write_folder(tmp_path_factory.mktemp("genai"), "genai"), ARCH, "sim")


@pytest.fixture(scope="module")
def optimum(tmp_path_factory):
    """Its folder, its Program, and the cache that has that."""
    folder = write_folder(tmp_path_factory.mktemp("optimum"), "optimum")
    return folder, Generator(folder, ARCH, "sim").program, os.environ["ROCFUSE_CACHE_DIR"]


def test_a_prompt_of_several_chunks_gives_onnxruntimes_tokens(genai):
    generation = genai.generate("abc de", 4)
    pieces = list(generation)
    assert [VOCABULARY[n] for n in generation.prompt_tokens] == ["<s>", *"abcĠdeĠso"]
    expected = greedy_tokens(layer("genai"), genai.program, generation.prompt_tokens, 4)
    assert generation.tokens == expected
    assert generation.text == "".join(pieces)
    assert generation.stop_reason == "max_new_tokens" and generation.tokens_per_second > 0


def test_only_the_last_position_meets_the_last_product(genai):
    def written(new):
        manifest = genai.program.planner.at({"new": new}).manifest
        products = [x for x in manifest.launches if "hip.matmul" in manifest.kernels[x.kernel].ops]
        return products[-1].bytes_written

    assert written(4) == written(1) <= 4 * len(VOCABULARY)


def test_the_mask_costs_nothing(genai, optimum):
    for program in (genai.program, optimum[1]):
        ops = {op for kernel in program.manifest.kernels.values() for op in kernel.ops}
        assert not ops & {"hip.reduce_sum", "hip.expand"}


def test_it_stops_at_a_full_cache(genai):
    generation = genai.generate("a" * 21, 100, raw=True).finish()
    assert generation.tokens == greedy_tokens(layer("genai"), genai.program, [0] + [2] * 21, 3)
    assert generation.stop_reason == "context" and genai.program.state.lengths == {"past": 24}
    assert genai.generate("a", 0).finish().tokens == []
    with pytest.raises(Error, match="the prompt has 25 tokens, but the cache has room for 24"):
        genai.generate("a" * 24, raw=True)


def test_a_later_generation_ends_an_earlier_one(genai):
    first, _ = genai.generate("a"), genai.generate("b")
    with pytest.raises(Error, match="a later one has taken the cache"):
        first.finish()


def test_a_token_is_one_graph_that_is_queued_before_the_last_is_awaited(optimum, monkeypatch):
    expected = greedy_tokens(layer("optimum"), optimum[1], [3, 4], 7)
    gpu, order = KernelGpu(monkeypatch, optimum[1]), []
    with optimum[1].bind(optimum[1].contents().parameters) as program:
        tokens = TokenLoop(program, "hip", {}).run([3, 4], 7, None)
        found = [next(tokens) for _ in range(4)]
        monkeypatch.setattr(program.planner, "stage", None)
        before = Counter(gpu.calls)
        monkeypatch.setattr(gpu, "_note", lambda name, **_: order.append(name))
        found += [next(tokens), next(tokens)]
        work = [
            x for x in order if x not in ("record", "stream_wait", "has_happened", "create_event")
        ]
        assert work == ["launch_graph", "host_wait"] * 2
        assert [*found, *tokens] == expected
    assert before["create_graph"] == 2 and not gpu.faults


def test_caches_that_all_slide_keep_only_their_window(tmp_path):
    model = layer("genai")
    [node] = [x for x in model.graph.node if x.op_type == "GroupQueryAttention"]
    node.attribute.append(onnx.helper.make_attribute("local_window_size", 3))
    node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    generator = Generator(write_folder(tmp_path, "genai", copy.deepcopy(model)), ARCH, "sim")
    generation = generator.generate("hello", 4, raw=True).finish()
    assert generator.program.state.types["past_key_values.0.key"].shape[2] == 3
    assert generation.tokens == greedy_tokens(model, generator.program, generation.prompt_tokens, 4)


@pytest.mark.parametrize(
    ("exporter", "dtype", "error"), [("optimum", "f16", 4e-3), ("genai", "bf16", 4e-2)]
)
def test_dtype_is_also_the_type_of_the_cache(tmp_path, exporter, dtype, error):
    generator = Generator(write_folder(tmp_path, exporter), ARCH, "sim", dtype=dtype)
    generation, program = generator.generate("hello", 3, raw=True).finish(), generator.program
    model = layer(exporter)
    wide = {name: replace(x, dtype=DType.F32) for name, x in program.state.types.items()}
    inputs = {x.name: wide.get(x.name) for x in model.graph.input}
    steps = [x for _, x in greedy_steps(model, inputs, [generation.prompt_tokens], 3)]
    assert generation.tokens == [logits[0, -1].argmax() for logits, *_ in steps]

    caches = program.state.read()
    assert list(caches) == ["past_key_values.0.key", "past_key_values.0.value"]
    for found, wanted in zip(caches.values(), steps[-1][1:]):
        assert found.dtype == DType(dtype).numpy
        np.testing.assert_allclose(np.float32(found), wanted, atol=error)
    one_token = program.planner.at({"new": 1}).manifest
    kernels = [one_token.kernels[x.kernel] for x in one_token.launches]
    assert [x.ops.count("rocfuse.store") for x in kernels if "hip.matmul" in x.ops][-2:] == [2, 0]
    attentions = [x.ops for x in program.manifest.kernels.values() if x.kind == "attention"]
    assert attentions
    assert not any("hip.cast" in ops[: ops.index("rocfuse.attention")] for ops in attentions)


def test_a_cache_keeps_its_type_without_dtype_or_with_another_reader(optimum, tmp_path):
    assert {x.dtype for x in optimum[1].state.types.values()} == {DType.F32}
    model = layer("optimum")
    model.graph.node.append(onnx.helper.make_node("Neg", ["past_key_values.0.value"], ["other"]))
    path = write_folder(tmp_path, "optimum", model) / "onnx" / "model.onnx"
    step = onnx.load_from_string(step_model(path, Sampling(0), "f16").model.edited)
    types = [x.type.tensor_type.elem_type for x in step.graph.input[1:]]
    assert types == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT]


def test_a_seed_repeats_the_text_and_each_token_has_noise_of_its_own(genai, tmp_path):
    generator = Generator(write_folder(tmp_path, "genai"), ARCH, "sim", sampling=Sampling(1e6))
    one, same, other = (generator.generate("a", 4, raw=True, seed=n).finish() for n in (1, 1, 2))
    assert one.tokens == same.tokens != other.tokens
    assert len(set(one.tokens)) > 2


def test_the_command_streams_or_reports_and_stops_at_the_end_token(optimum, capsys, cache_folder):
    folder, program, cache = optimum
    prompt = [0, *(VOCABULARY.index(x) for x in "world")]
    expected = greedy_tokens(layer("optimum"), program, prompt, 5)
    end = next(n for n in range(4, 0, -1) if expected[n] not in expected[:n])
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [99, expected[end]]})
    )
    command = ["generate", str(folder), "--prompt", "world", "--raw", "--device", "sim"]
    command += ["--arch", ARCH]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCFUSE_CACHE_DIR", cache)
        patch.setattr("rocfuse.driver.compiler._build", None)  # the cache has it
        assert main([*command, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert main(command) == 0
    assert report["tokens"] == expected[: end + 1] and report["stop_reason"] == "end_token"
    assert report["launches_per_token"] <= 7
    weights = program.report()["weight_bytes"]
    assert np.isclose(report["bytes_per_token"], weights, rtol=0.6)
    output = capsys.readouterr()
    assert output.out == report["text"] + "\n"
    assert "tokens/s; stopped by the end token" in output.err
