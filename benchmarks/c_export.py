"""Time a call from C, and check that real models' exports give Python's bits.

    python benchmarks/c_export.py --arch sm_90 --prepare programs --minilm FILE   needs no GPU
    python benchmarks/c_export.py --programs programs                             needs no MLIR

`--minilm`, `--piper` and `--decoder` each take an ONNX file, the last from Optimum or
onnxruntime-genai. Large weights are noise with the real ones' mean and spread, so that they need
not be copied.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gpu_bench import parse_flags

import rocfuse
from rocfuse.export.project import export
from rocfuse.types.datatypes import Array
from rocfuse.types.seeds import SEED

ADD = """<ir_version: 10, opset_import: ["" : 21]>
    add (float[1024] x, float[1024] y) => (float[1024] z) { z = Add(x, y) }"""
MOST_KEPT = 8192
"""Weights of up to this many elements keep their real values."""
BUILDS = {"optimised": ["-O2"], "sanitized": ["-g", "-fsanitize=address,undefined"]}
Feed = dict[str, Array]


def _sentences(program: rocfuse.Program, random: np.random.Generator) -> Iterator[Feed]:
    for shape in (1, 16), (3, 200), (0, 5), (2, 0), (8, 128), (1, 1):
        feed = {name: random.integers(0, 2, shape) for name in program.inputs}
        yield from [feed | {"input_ids": random.integers(0, 30_000, shape)}] * 3


def _phonemes(_: rocfuse.Program, random: np.random.Generator) -> Iterator[Feed]:
    for count in 20, 64, 7:
        ids, scales = random.integers(1, 100, (1, count)), np.float32([0.667, 1, 0.8])
        yield from [{"input": ids, "input_lengths": np.int64([count]), "scales": scales}] * 3


def _tokens(program: rocfuse.Program, random: np.random.Generator) -> Iterator[Feed]:
    past = 0
    for new in 13, *[1] * 40, 5, 1:
        feed = {
            "input_ids": random.integers(0, 1000, (1, new)),
            "attention_mask": np.ones((1, past + new), np.int64),
            "position_ids": np.arange(past, past + new)[None],
        }
        yield {name: feed[name] for name in program.inputs}
        past += new


FEEDS = {"minilm": _sentences, "piper": _phonemes, "decoder": _tokens}


def prepare(name: str, path: Path, arch: str, folder: Path) -> None:
    import onnx

    graph = onnx.load(path).graph
    pasts = (x.name for x in graph.input if x.name.startswith("past_key_values"))
    state = {x.replace("past_key_values", "present"): x for x in pasts}
    program = rocfuse.compile(path, arch, dtype="f16" if name == "minilm" else None, state=state)
    program.save(folder / f"{name}.rocfuse", weights=False)
    real = program.contents().parameters or {}
    kept = {key: x for key, x in real.items() if x.size <= MOST_KEPT}
    np.savez(folder / f"{name}.npz", allow_pickle=False, **kept)
    moments = {key: [x.mean(dtype=float), x.std(dtype=float)] for key, x in real.items()}
    (folder / f"{name}.json").write_text(json.dumps(moments))


def seeded(name: str, folder: Path) -> rocfuse.Program:
    program, random = rocfuse.load(folder / f"{name}.rocfuse"), np.random.default_rng(0)
    weights = dict(np.load(folder / f"{name}.npz"))
    for key, (mean, spread) in json.loads((folder / f"{name}.json").read_text()).items():
        if key not in weights:
            type = program.manifest.parameters[key]
            noise = random.standard_normal(type.shape, np.float32) * spread + mean
            weights[key] = noise.astype(type.dtype.numpy)
    return program.bind(weights)


def build(program: rocfuse.Program, folder: Path) -> None:
    """Make an executable of each kind. They share the kernels, which take longest to compile."""
    export(program, folder, "the")
    sources = ["the_model.c", "rocfuse.c", Path(__file__).with_suffix(".c").resolve(), "code.o"]
    cc = ["cc", "-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."]
    subprocess.run([*cc, "-c", "the_model_code.c", "-o", "code.o"], cwd=folder, check=True)
    for kind, flags in BUILDS.items():
        command = [*cc, *flags, *sources, "-ldl", "-lm", "-pthread", "-o", kind]
        subprocess.run(command, cwd=folder, check=True)


def write_runs(program: rocfuse.Program, feeds: list[Feed], path: Path) -> None:
    """Each run's inputs, and the outputs that Python gets, in the form that c_export.c reads."""
    seed = [np.array(7, np.int64)] if SEED in program.planner.inputs else []
    counts = len(program.inputs) + len(seed), len(program.outputs), len(feeds)
    with path.open("wb") as file:
        file.write(np.int64(counts).tobytes())
        for feed in feeds:
            outputs = program.run(feed, seed=7)
            if not all(np.isfinite(y).all() for y in outputs):
                raise SystemExit("an output is not finite, so equal bits would show little")
            for x in (*(feed[name] for name in program.inputs), *seed, *outputs):
                file.write(np.int64(x.shape).tobytes() + x.tobytes())


def execute(folder: Path, kind: str, *arguments: str) -> str:
    # CUDA maps memory where AddressSanitizer would forbid it.
    environment = os.environ | {"ASAN_OPTIONS": "protect_shadow_gap=0"}
    command = [f"./{kind}", "the_model.weights", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


def measure(programs: Path, scratch: Path) -> None:
    models = {x: seeded(x, programs) for x in FEEDS if (programs / f"{x}.rocfuse").exists()}
    built = {"add": rocfuse.load(programs / "add.rocfuse"), **models}
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, built.values(), (scratch / name for name in built)))
    print(f"three tensors on the GPU: {execute(scratch / 'add', 'optimised')}", flush=True)
    for name, program in models.items():
        folder = scratch / name
        write_runs(program, list(FEEDS[name](program, np.random.default_rng(1))), folder / "runs")
        sources = (x for x in folder.glob("*.[ch]") if x.name != "the_model_code.c")
        print(f"{name}: {sum(x.stat().st_size for x in sources) / 1000:.0f} kB besides the kernels")
        for kind in BUILDS:
            print(f"  {kind}: {execute(folder, kind, 'runs')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in FEEDS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    options = parse_flags(parser)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or options.prepare or Path(scratch)
        if options.arch:
            import onnx.parser

            folder.mkdir(parents=True, exist_ok=True)
            rocfuse.compile(onnx.parser.parse_model(ADD), options.arch).save(folder / "add.rocfuse")
            for name in (name for name in FEEDS if getattr(options, name)):
                prepare(name, getattr(options, name), options.arch, folder)
        if not options.prepare:
            measure(folder, Path(scratch))


if __name__ == "__main__":
    main()
