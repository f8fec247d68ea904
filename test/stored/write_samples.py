"""Writes a release's samples of the stored formats. Run it once, in a checkout of the release:

PYTHONPATH=.:test python test/stored/write_samples.py test/stored/VERSION
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from support import scripted_gpu
from support.stored_models import DECODERS, NARROWED, RESPELLED, REWRITTEN, SAMPLES

import rocfuse
from rocfuse.checking.selftest.graphs import graph, single
from rocfuse.tools.main import main
from rocfuse.tuning.bench import Outcome

TUNED = ("gemm-mfma", "gemm-wmma", "attention-mfma", "conv-norm", "dynamic")
SELFTEST_CASES = ("edge/max-of-nan", "elementwise/7xf16,1xf16")


class StandInGpu:
    """Its times are made up: every candidate passes, and is faster than the one before it."""

    name, compute_units = "Stand-in GPU", 40

    def __init__(self, device, arch):
        self._seconds = 1e-4

    def attempt(self, exams, candidate):
        self._seconds *= 0.9
        return Outcome("passed", self._seconds)

    def close(self):
        pass


def write_programs(folder):
    results = {}
    for name, sample in SAMPLES.items():
        program = sample.compile()
        program.save(folder / f"{name}.rocfuse", weights=sample.has_weights)
        for number, inputs in enumerate(sample.inputs()):
            [results[f"{name}.{number}"]] = program.run(inputs, "sim")
    np.savez_compressed(folder / "results.npz", **results)


def write_plan(folder):
    """It is edited to split a kernel, so that replaying it differs from planning anew."""
    path = folder / "plan.json"
    assert main(["explain", str(folder / "conv-norm.rocfuse"), "--save-plan", str(path)]) == 0
    plan = json.loads(path.read_text())
    pair = [line.split()[0] for line in plan["groups"][-1][-2:]]
    path.write_text(path.read_text().replace('"forbid": []', f'"forbid": [{json.dumps(pair)}]'))


def write_database(folder, samples):
    """With the configs that it gives to each sample's kernels."""
    with mock.patch("rocfuse.tuning.tuner.Examiner", StandInGpu):
        for sample in samples.values():
            rocfuse.tune(sample.compile())
    configs = {name: measured_configs(sample.compile()) for name, sample in samples.items()}
    (folder / "tuned.json").write_text(json.dumps(configs, indent=2) + "\n")
    database = Path(os.environ["ROCFUSE_CACHE_DIR"], "tuning.db")
    (folder / "tuning.db").write_bytes(database.read_bytes())


def measured_configs(program):
    kernels = program.report()["kernels"].values()
    return sorted({x["perf_config"] for x in kernels if x["config_origin"] == "measured"})


def write_bundles(folder):
    square = f"{scripted_gpu.SIDE}x{scripted_gpu.SIDE}xf16"
    product = str(graph(single("hip.matmul"), square, square))
    rocfuse.tune(product, "gfx942", prepare=folder / "candidates.zip")
    words = ["selftest", "--arch", "gfx942", "--prepare", str(folder / "selftest.zip")]
    assert main([*words, *(f"--only={case}" for case in SELFTEST_CASES)]) == 0


def write_rewritten(folder, planned, tuned):
    """A plan for each of these models, and a database of their own."""
    folder.mkdir()
    with tempfile.TemporaryDirectory() as os.environ["ROCFUSE_CACHE_DIR"]:
        for name, sample in planned.items():
            sample.compile().save(program := Path(os.environ["ROCFUSE_CACHE_DIR"], "x.rocfuse"))
            assert main(["explain", str(program), "--save-plan", str(folder / f"{name}.json")]) == 0
        write_database(folder, tuned)


if __name__ == "__main__":
    (samples := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as os.environ["ROCFUSE_CACHE_DIR"]:
        write_programs(samples)
        write_plan(samples)
        write_bundles(samples)
        write_database(samples, {name: SAMPLES[name] for name in TUNED})
    write_rewritten(samples / "rewritten", REWRITTEN | RESPELLED | NARROWED, REWRITTEN)
    write_rewritten(samples / "decoders", DECODERS, DECODERS)
