"""What fusion does to real models, and whether they come out right. Needs no GPU.

    python benchmarks/models.py MODELS             launches, bytes and workspace under each planner
    python benchmarks/models.py MODELS --verify    compile for each gfx target, and simulate

MODELS is a folder made by export_models.py. `--verify` needs onnxruntime, and fails if a kernel
uses scratch memory, a result is wrong, or a model exceeds a limit in real_models.py.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from real_models import MODELS, TOLERANCE, Model, compiled, verified
from tables import GFX_TARGETS, is_chosen, mebibytes, new_parser, print_table, save

PLANNERS = ("none", "chains", "graph")
Results = dict[str, list[dict[str, Any]]]


def under_each_planner(model: Model, folder: Path) -> list[dict[str, Any]]:
    flags = ["--arch=gfx942", *model.flags("f16")]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "model.rocfuse"
        return [
            {"fusion": name} | compiled(model.path(folder), program, f"--fusion={name}", *flags)
            for name in PLANNERS
        ]


def on_each_target(model: Model, folder: Path) -> list[dict[str, Any]]:
    results = []
    for arch in GFX_TARGETS:
        for dtype in TOLERANCE:
            results.append({"arch": arch, "dtype": dtype} | verified(model, folder, arch, dtype))
            print(model.name, results[-1], file=sys.stderr, flush=True)
    return results


def print_planners(results: Results) -> None:
    columns = {"launches": str, "bytes": mebibytes, "workspace": mebibytes}
    print(f"For gfx942 in f16. Each cell is {' / '.join(PLANNERS)}.\n")
    print_table(
        ["Model", "Launches", "Moved, MiB", "Workspace, MiB"],
        (
            [name, *(" / ".join(show(run[key]) for run in runs) for key, show in columns.items())]
            for name, runs in results.items()
        ),
    )


def print_verification(results: Results) -> None:
    def launches(runs: list[dict[str, Any]], arch: str) -> str:
        return " / ".join(str(run["launches"]) for run in runs if run["arch"] == arch)

    def spills(runs: list[dict[str, Any]]) -> str:
        spilling = sum(len(run["spilling"]) for run in runs)
        return f"{spilling} of {sum(run['kernels'] for run in runs)}"

    print_table(
        [f"Launches, {' / '.join(TOLERANCE)}", *GFX_TARGETS, "Kernels with scratch"],
        (
            [name, *(launches(runs, arch) for arch in GFX_TARGETS), spills(runs)]
            for name, runs in results.items()
        ),
    )
    print_table(
        ["Simulated", "Target", "Type", "Relative error", "CPU s", "Peak memory, MiB"],
        (
            [
                *(name, run["arch"], run["dtype"]),
                f"{run['error']:.1e}",
                f"{run['simulated_seconds']:.0f}",
                f"{run['simulated_bytes'] / 2**20:.0f}",
            ]
            for name, runs in results.items()
            for run in runs
            if "error" in run
        ),
        labels=3,
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("models", type=Path, help="the folder of ONNX files")
    parser.add_argument("--verify", action="store_true", help="compile and simulate instead")
    options = parser.parse_args()
    measure, results = on_each_target if options.verify else under_each_planner, {}
    for model in MODELS:
        if is_chosen(options, model.name):
            results[model.name] = measure(model, options.models)
            save(options, results)
    (print_verification if options.verify else print_planners)(results)
    problems = [
        f"{name}, {run['arch']}, {run['dtype']}: {problem}"
        for name, runs in results.items()
        for run in runs
        for problem in run.get("problems", ())
    ]
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
