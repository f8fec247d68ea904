"""MiniLM and a SmolLM2 token take one launch each, and are right as machine code at a small size.

MiniLM is read from the folder that ROCFUSE_TEST_MODELS names, which benchmarks/export_models.py
fills.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support.emulator.driver import EmulatedGpu
from support.persistent import is_one_launch
from support.stateful import normal

import rocfuse
from rocfuse.checking.check import check, first_failure

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from workloads.decoders import DECODERS

pytestmark = pytest.mark.large

SMOLLM2 = DECODERS["smollm2_135m_f16"]
MINILM_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
on_cdna_and_rdna = pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])


@pytest.fixture
def minilm():
    if "ROCFUSE_TEST_MODELS" not in os.environ:
        pytest.skip("set ROCFUSE_TEST_MODELS to a folder made by benchmarks/export_models.py")
    return Path(os.environ["ROCFUSE_TEST_MODELS"], "minilm.onnx")


def sentence_encoder(source, arch, tokens):
    shapes = dict.fromkeys(MINILM_INPUTS, (1, tokens))
    return rocfuse.compile(source, arch, "persistent", dtype="f16", shapes=shapes)


def assert_one_lean_launch(manifest):
    assert is_one_launch(manifest)
    assert manifest.kernels[manifest.persistent.kernel].resources.scratch_bytes == 0


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-2 * np.abs(want).max(), equal_nan=False)


def test_all_of_minilm_is_one_launch(arch, minilm):
    assert_one_lean_launch(sentence_encoder(minilm, arch, 128).manifest)


def test_all_of_a_smollm2_token_is_one_launch(arch, tmp_path):
    SMOLLM2.prepare(arch, path := tmp_path / "step.rocfuse", "persistent")
    assert_one_lean_launch(rocfuse.load(path).manifest)


@on_cdna_and_rdna
def test_two_layers_of_minilm_match_onnxruntime(arch, minilm):
    whole, last = onnx.load(minilm), "/encoder/layer.1/output/LayerNorm/Add_1_output_0"
    whole.graph.value_info.append(onnx.ValueInfoProto(name=last, type=whole.graph.output[0].type))
    source = onnx.utils.Extractor(whole).extract_model(list(MINILM_INPUTS), [last])
    places = np.arange(16)[np.newaxis]
    inputs = dict(zip(MINILM_INPUTS, (1000 + 97 * places, 1 * (places < 13), places // 8)))
    [want] = onnxruntime.InferenceSession(source.SerializeToString()).run(None, inputs)
    gpu = EmulatedGpu(arch)
    with sentence_encoder(source, arch, places.size) as program:
        assert_close(program.run(inputs, "sim")[0], want)
        assert_close(gpu.run(program, inputs)[0], want)
    assert [x.kernel for x in gpu.launches] == ["persistent"]


@on_cdna_and_rdna
def test_a_small_smollm2_matches_the_checked_simulator(arch, tmp_path):
    """The second token comes from the first, and attends to its row of the caches."""
    small = replace(SMOLLM2, layers=2, width=192, heads=3, key_heads=1, inner=256, words=512)
    small.prepare(arch, path := tmp_path / "step.rocfuse", "persistent")
    weights = {
        name: normal(seed, *x.shape) / (x.shape[-1] ** 0.5 if matrix in small.matrices else 1)
        for seed, (name, x) in enumerate(rocfuse.load(path).manifest.parameters.items())
        for matrix in [name.rpartition(".")[2]]
    }
    weights = {name: x.astype(np.float16) for name, x in weights.items()}
    state = {f"input{n}": normal(n, 1, 1, 70, small.size).astype(np.float16) for n in range(1, 5)}
    gpu = EmulatedGpu(arch)
    with rocfuse.load(path, weights) as program, rocfuse.load(path, weights) as peer:
        for each in (program, peer):
            each.state.write({"input0": np.array([7]), **state})
        assert first_failure(check(peer, {})) is None
        for _ in range(2):
            assert_close(gpu.run(program, {})[0], peer.run({}, "sim")[0])
        got, want = (x.state.read() for x in (program, peer))
    assert got.pop("input0") == want.pop("input0")
    for name, cache in want.items():
        assert_close(got[name], cache)
    assert [x.kernel for x in gpu.launches] == ["persistent"] * 2
