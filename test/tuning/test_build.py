"""The build step: spaces, executors, and entries that are modelled for want of a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from support.checked import checked, only_kernel, with_config

import rocfuse
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.graphs import graph, relu, single
from rocfuse.dialects import perf_config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen import pool
from rocfuse.storage.database import Database
from rocfuse.support.processes import child_environment
from rocfuse.targets.products import typical_gpu
from rocfuse.tuning import candidates, source
from rocfuse.tuning.bundle import Bundle
from rocfuse.tuning.exam import cases_for
from rocfuse.tuning.search_order import ordered
from rocfuse.tuning.subjects import subjects_of
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep


def biased(b, x, w, bias):
    return relu(b, b.op("hip.add", b.op("hip.matmul", x, w), bias))


BY_NIBBLES = single("hip.matmul_nbits", K=256, N=32, bits=4, block_size=32)
MODELS = {
    "contraction": lambda: graph(biased, "40x512xf16", "512x48xf16", "48xf16"),
    "attention": lambda: graph(single("rocfuse.attention", scale=0.2), *["1x2x70x32xf16"] * 3),
    "reduction": lambda: graph(single("hip.miopen.softmax"), "24x200xf32"),
    "matrix-vector": lambda: graph(single("hip.matmul"), "1x256xf16", "256x40xf16"),
    "transpose": lambda: graph(lambda b, x: b.transpose(x, (1, 0)), "100x72xf16"),
    "elementwise": lambda: graph(lambda b, x: b.op("hip.log", x), "5000xf32"),
    "bytes": lambda: graph(single("rocfuse.quantized_matmul"), "40x512xui8", "512x48xi8"),
    "packed": lambda: graph(BY_NIBBLES, "5x256xf16", "32x128xui8", "32x8xf16"),
    "fp8": lambda: graph(single("rocfuse.quantized_matmul"), *["48x48xf8E4M3FN"] * 2),
}


def subject_of(module, arch="gfx942", **options):
    [subject] = subjects_of(rocfuse.compile(module, arch, **options).manifest)
    return subject


def space_of(subject, arch, count, plain_abi=False):
    with source.parsed(subject.kernel.source) as function:
        default = perf_config.parse(subject.default)
        found = ordered(KernelGraph.of(function), default, typical_gpu(arch), plain_abi, {}, [])
        return [config for config, _ in islice(found, count)]


@pytest.mark.parametrize(("kind", "arch"), list(zip(MODELS, ["gfx942", "gfx1201", "gfx1151"] * 3)))
def test_each_kind_has_a_space_of_right_configs(kind, arch):
    subject = subject_of(MODELS[kind](), arch)
    space = space_of(subject, arch, 8)
    assert str(space[0]) == subject.default and len(set(space)) == 8
    for config in space[1], space[-1]:
        checked(with_config(MODELS[kind](), str(config), arch), arch)

    [case] = cases_for(subject)
    with source.parsed(subject.kernel.source) as function:
        [ours], [theirs] = case.expected, expect(function, case.inputs)
    assert np.isfinite(ours.value).all(), "the inputs suit the kernel"
    for end in ("value", "low", "high"):
        assert np.array_equal(getattr(ours, end), getattr(theirs, end))


def test_a_few_rows_by_packed_weights_try_both_schedules():
    subject = subject_of(graph(BY_NIBBLES, "1x256xf16", "32x128xui8", "32x8xf16"))
    space = space_of(subject, "gfx942", 24)
    assert {config.prefix for config in space} == {"packed:v1:", "direct:v1:"}
    assert np.isfinite(cases_for(subject)[0].expected[0].value).all()


def test_nothing_is_split_where_there_is_no_workspace():
    subject = subject_of(graph(single("hip.matmul"), "16x4096xf16", "4096x16xf16"))
    ours, plain = (space_of(subject, "gfx942", 8, plain_abi)[1:] for plain_abi in (False, True))
    assert any(config.split_k > 1 for config in ours)
    assert plain and not any(config.split_k > 1 or config.stream_k for config in plain)


@pytest.mark.slow
def test_the_key_is_the_whole_kernel_and_no_name():
    def key(body=biased, x="40x64xf16", w="64x48xf16", bias="48xf16", rename=str, **options):
        return subject_of(rename(str(graph(body, x, w, bias))), **options).kernel.digest

    def clamped(b, x, w, bias):
        y = b.op("hip.add", b.op("hip.matmul", x, w), bias)
        return b.op("hip.max", y, b.scalar(1, DType.F16))

    def turned(b, x, w, bias):
        return b.transpose(biased(b, x, w, bias), (1, 0))

    keys = [key(), key(clamped), key(turned), key(bias="1xf16"), key(numerics="fast")]
    keys.append(key(x="40x64xbf16", w="64x48xbf16", bias="48xbf16"))
    assert len(set(keys)) == len(keys)
    assert key(rename=lambda text: "\n\n" + text.replace("main_graph", "other")) == keys[0]


def test_only_full_searches_elementwise_kernels(tmp_path, monkeypatch):
    monkeypatch.setitem(candidates.SPACES, "full", 3)
    program = rocfuse.compile(MODELS["elementwise"](), "gfx942")
    for space, count in {"quick": 0, "full": 3}.items():
        report = rocfuse.tune(program, space=space, prepare=tmp_path / space)
        assert list(report["kernels"].values()) == [{"candidates": count}]


def test_a_kernel_with_an_empty_space_keeps_its_default():
    report = rocfuse.tune(graph(single("hip.neg"), "3xf32"), "gfx942", "full", device="sim")
    [kernel] = report["kernels"].values()
    assert (kernel["config_origin"], kernel["tried"]) == ("default", {})


@pytest.mark.slow
def test_a_config_that_the_user_wrote_is_neither_tuned_nor_replaced():
    rocfuse.tune(MODELS["contraction"](), "gfx942", device="sim")
    written = str(with_config(MODELS["contraction"](), "gemm:mPerBlock=64", "gfx942"))
    [kernel] = rocfuse.compile(written, "gfx942").report()["kernels"].values()
    assert (kernel["perf_config"], kernel["config_origin"]) == ("gemm:mPerBlock=64", "given")
    assert rocfuse.tune(written, "gfx942", device="sim")["kernels"] == {}


def test_candidates_that_spill_or_do_not_compile_are_left_out(product, tmp_path, monkeypatch):
    program, run_jobs = rocfuse.compile(product, "gfx942"), pool.run_jobs
    fates = iter(["spills", "spills", "refused"])

    def flawed(jobs):
        [compiled] = run_jobs(jobs)
        spilling = replace(compiled, resources=replace(compiled.resources, scratch_bytes=16))
        return [spilling if next(fates) == "spills" else rocfuse.Error("cannot select")]

    monkeypatch.setattr(pool, "run_jobs", flawed)
    monkeypatch.setitem(candidates.SPACES, "quick", 3)
    with ThreadPoolExecutor(1) as in_order:
        rocfuse.tune(program, prepare=tmp_path / "b", executor=in_order)
    built = Bundle(tmp_path / "b").read(0)[1]
    assert [x.status for x in built] == ["passed", "spills", "refused"], "the default always runs"


@pytest.mark.slow
def test_a_dask_cluster_builds_the_same_bundle(product, prepared, tmp_path):
    from distributed import Client

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with Client(host="127.0.0.1", local_directory=tmp_path, **options) as client:
        rocfuse.tune(product, "gfx942", prepare=tmp_path / "b", executor=client.get_executor())
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(tasks.values()) == 8
    assert Bundle(tmp_path / "b").read(0) == Bundle(prepared).read(0)


@pytest.fixture
def poor_default(monkeypatch):
    """So that the model surely prefers another config."""
    poor = perf_config.GemmConfig(128, 128, 16, waves=2)
    monkeypatch.setattr("rocfuse.lowering.families.gemm.routing.gemm_config", lambda *_, **__: poor)


@pytest.mark.slow
def test_with_no_gpu_entries_are_modelled_and_simulated(poor_default, tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    rocfuse.compile(MODELS["contraction"](), "gfx1201").save(tmp_path / "p.rocfuse")
    with pytest.warns(UserWarning, match="modelled, not measured"):
        [tuned] = rocfuse.tune(tmp_path / "p.rocfuse")["kernels"].values()
    assert tuned["tried"] == {"passed": 1} and tuned["seconds"] < tuned["default_seconds"]
    [again] = rocfuse.tune(tmp_path / "p.rocfuse", device="sim")["kernels"].values()
    assert again == tuned | {"tried": {}}, "the winner is not simulated twice"
    program = checked(MODELS["contraction"](), "gfx1201")
    assert only_kernel(program).perf_config == tuned["perf_config"] != tuned["default_config"]
    assert [x["config_origin"] for x in program.report()["kernels"].values()] == ["modelled"]


@pytest.mark.slow
def test_a_modelled_favourite_that_is_wrong_on_the_simulator_loses(poor_default, monkeypatch):
    program, job_for, asked = rocfuse.compile(MODELS["contraction"]()), source.job_for, []

    def miscompiled(function, config, *others):
        asked.append(config)
        job = job_for(function, config, *others)
        return (
            replace(job, source=job.source.replace("hip.add", "hip.sub"))
            if len(asked) == 2
            else job
        )

    monkeypatch.setattr(source, "job_for", miscompiled)
    [tuned] = rocfuse.tune(program, device="sim")["kernels"].values()
    assert (tuned["tried"], tuned["perf_config"]) == ({"wrong": 1, "passed": 1}, asked[2])
    with Database() as database:
        assert [(x.config, x.status) for x in database.trials()] == [(asked[1], "wrong")]


def test_a_kernel_that_the_reference_cannot_pin_down_is_not_tuned():
    never_a_number = graph(
        lambda b, x: b.op("hip.sqrt", b.op("hip.neg", b.op("hip.exp", x))), "9xf32"
    )
    with pytest.raises(rocfuse.Error, match="cannot tell a wrong result"):
        cases_for(subject_of(never_a_number))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": None}, "needs its target"),
        ({"space": "huge"}, "unknown space"),
        ({"budget": float("nan")}, "positive number"),
        ({"executor": 4}, "must be a concurrent.futures.Executor"),
        ({"database": 4}, "must be the path of a file"),
        ({"prepare": "a\0"}, "null character"),
        ({"device": []}, "unknown device"),
        ({"device": "cuda"}, 'runs on the device "hip"'),
        ({"prepare": "b", "device": "sim"}, "'device' does not apply"),
        ({"fuson": "none"}, "the argument 'fuson'"),
    ],
)
def test_bad_arguments(product, arguments, message):
    with pytest.raises(rocfuse.Error, match=message):
        rocfuse.tune(product, **{"arch": "gfx942"} | arguments)


@pytest.mark.slow
def test_the_key_is_the_same_in_another_process(tmp_path):
    (path := tmp_path / "model.mlir").write_text(str(MODELS["contraction"]()))
    command = [sys.executable, "-m", "rocfuse", "explain", path, "--arch=gfx1201", "--json"]
    printed = subprocess.check_output(command, env=child_environment(PYTHONHASHSEED="1"))
    [kernel] = json.loads(printed)["kernels"].values()
    assert kernel["tuning_key"] == subject_of(path).kernel.digest
