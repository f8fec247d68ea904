"""Compile time and memory beside IREE at O3, cold and warm, start-up included. Needs no GPU.

    python benchmarks/compile_time.py MODELS [--only minilm] [--arch gfx942] [--dtype f16]

MODELS is a folder made by export_models.py. Both compilers get the same file, with its shapes
pinned. They take turns, and each time is the least of the repeats.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from beside_iree import DEMOTE, FLAGS, Source, prepared
from real_models import MODELS, Model
from tables import is_chosen, mebibytes, new_parser, print_table, save
from usage import Usage, measured, peak_of_all

SMALL_FILE = Path(__file__).parents[1] / "examples" / "residual_block.mlir"
SPARE_BYTES = 500 * 10**6
"""What a compile may use beyond twice the weights."""

Command = list[object]
Result = dict[str, Any]


def _least(runs: Iterable[Usage]) -> dict[str, float]:
    runs = list(runs)
    return {"wall": min(x.wall_seconds for x in runs), "cpu": min(x.cpu_seconds for x in runs)}


def _empty_the_cache() -> None:
    shutil.rmtree(os.environ["ROCFUSE_CACHE_DIR"], ignore_errors=True)


def compare(model: Model, options: Any, scratch: Path) -> Result:
    path, import_flags = prepared(Source(model.name, model.path(options.models), model), scratch)
    text, is_f16 = scratch / "imported.mlir", options.dtype == "f16"
    ours: Command = ["rocfuse", "compile", path, "-o", scratch / "out", f"--arch={options.arch}"]
    ours += ["--dtype=f16"] * is_f16
    importing: Command = ["iree-import-onnx", path, "-o", text, *import_flags]
    compiling: Command = ["iree-compile", text, "-o", scratch / "out", *FLAGS]
    compiling += [f"--iree-rocm-target={options.arch}", *[DEMOTE] * is_f16]

    def turn() -> dict[str, Usage]:
        _empty_the_cache()
        steps = {"cold": ours, "warm": ours, "import": importing, "compile": compiling}
        return {name: measured(*command) for name, command in steps.items()}

    for command in (ours, importing):
        measured(*command)  # so that Python has its bytecode, as after pip install
    turns = [turn() for _ in range(options.repeats)]
    result: Result = {name: _least(x[name] for x in turns) for name in turns[0]}
    _empty_the_cache()
    return result | {
        "peak_bytes": peak_of_all(*ours),
        "iree_peak_bytes": max(turns[0][name].peak_bytes for name in ("import", "compile")),
        "weight_bytes": sum(len(x.raw_data) for x in onnx.load(path).graph.initializer),
    }


def small_jobs(options: Any, scratch: Path) -> Result:
    arch = f"--arch={options.arch}"
    commands: dict[str, Command] = {
        "rocfuse-opt": ["rocfuse-opt"],
        "rocfuse-opt --hip-fuse-rocmlir": ["rocfuse-opt", "--hip-fuse-rocmlir", arch],
        "rocfuse-opt --fuse": ["rocfuse-opt", "--fuse", arch],
        "rocfuse compile, cold": ["rocfuse", "compile", "--no-cache", arch],
        "rocfuse compile, warm": ["rocfuse", "compile", arch],
    }
    results = {}
    for name, command in commands.items():
        command = [*command, SMALL_FILE, "-o", scratch / "out"]
        _, *runs = (measured(*command) for _ in range(1 + max(options.repeats, 3)))
        results[name] = _least(runs)
    return results


def print_results(models: dict[str, Result], small: Result) -> None:
    for clock, title in (("wall", "Wall time, s"), ("cpu", "CPU time, s")):
        rows = []
        for name, x in models.items():
            cold, warm, *iree = (x[step][clock] for step in ("cold", "warm", "import", "compile"))
            shares = cold / sum(iree), warm / cold
            rows.append([name, *(f"{figure:.2f}" for figure in (cold, warm, *iree, *shares))])
        steps = "Cold", "Warm", "`iree-import-onnx`", "`iree-compile`"
        print_table([title, *steps, "Cold / IREE", "Warm / cold"], rows)
    rows = []
    for name, x in models.items():
        allowed = 2 * x["weight_bytes"] + SPARE_BYTES
        sizes = x["weight_bytes"], x["peak_bytes"], allowed, x["iree_peak_bytes"]
        rows.append([name, *map(mebibytes, sizes)])
    limit = "Twice the weights and 500 MB"
    print_table(["Memory, MiB", "Weights", "Peak, all processes", limit, "IREE's peak"], rows)
    print_table(
        [SMALL_FILE.name, "Wall time, s", "CPU time, s"],
        ([f"`{name}`", f"{x['wall']:.2f}", f"{x['cpu']:.2f}"] for name, x in small.items()),
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.set_defaults(only=["minilm", "resnet50"])
    parser.add_argument("models", type=Path, help="the folder of ONNX files")
    parser.add_argument("--arch", default="gfx942")
    parser.add_argument("--dtype", choices=("f32", "f16"), default="f32")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, models = Path(name), {}
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        os.environ["ROCFUSE_CACHE_DIR"] = str(scratch / "cache")
        for model in MODELS:
            if is_chosen(options, model.name):
                print(model.name, file=sys.stderr, flush=True)
                models[model.name] = compare(model, options, scratch)
        small = small_jobs(options, scratch)
    save(options, {"models": models, "small": small})
    print(f"For {options.arch} in {options.dtype}, on {len(os.sched_getaffinity(0))} cores.\n")
    print_results(models, small)


if __name__ == "__main__":
    main()
