"""Compile the same ONNX files with rocfuse and with IREE, and compare what comes out. Needs no GPU.

    python benchmarks/beside_iree.py MODELS --json both.json
    python benchmarks/beside_iree.py MODELS --stored both.json    compile with rocfuse only

MODELS is a folder made by export_models.py. The models are compiled in f16, and the elementwise and
reduction workloads in their own types. IREE builds each file at O3, with and without its optional
fusions. Its own demotion to f16 fails on some models, so it also gets them converted beforehand.
Each of its figures is the best that any of those builds reached.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgpack
import onnx
from elftools.elf.elffile import ELFFile
from onnxruntime.transformers.float16 import convert_float_to_float16
from real_models import MODELS, Model, compiled
from tables import is_chosen, mebibytes, new_parser, print_table, save
from usage import CommandError, measured
from workloads import streaming
from workloads.onnx_form import as_onnx

TARGETS = ("gfx942", "gfx1151")
FLAGS = ("--iree-hal-target-device=hip", "--iree-opt-level=O3")
DEMOTE = "--iree-input-demote-f32-to-f16"
FUSIONS = {
    "pads": "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
    "siblings": "--iree-dispatch-creation-enable-fuse-horizontal-contractions",
}
_OLDEST_OPSET = 20
"""IREE reads only recent versions of many ops."""

Result = dict[str, Any]


@dataclass(frozen=True)
class Source:
    name: str
    path: Path
    model: Model | None = None


def prepared(source: Source, scratch: Path, converted: bool = False) -> tuple[Path, list[str]]:
    """The file with its shapes pinned, and the flags that IREE needs to import it."""
    proto = onnx.load(source.path)
    for x in proto.graph.input if source.model else ():
        for extent, size in zip(x.type.tensor_type.shape.dim, source.model.inputs[x.name].shape):
            extent.dim_value = size
    if converted:
        with warnings.catch_warnings(action="ignore"):  # one for each weight that it clips
            proto = convert_float_to_float16(proto)
    onnx.save(proto, path := scratch / "prepared.onnx")
    is_old = any(not x.domain and x.version < _OLDEST_OPSET for x in proto.opset_import)
    return path, [f"--opset-version={_OLDEST_OPSET}"] * is_old


def _imported(source: Source, converted: bool, scratch: Path) -> tuple[Path, float]:
    """IREE's form of the file, and the time to make it. Pinning and converting are not timed."""
    (path, flags), result = prepared(source, scratch, converted), scratch / "imported.mlir"
    return result, measured("iree-import-onnx", path, "-o", result, *flags).cpu_seconds


def _kernels_in(code_object: Path) -> Iterator[dict[str, Any]]:
    with code_object.open("rb") as file:
        for note in ELFFile(file).get_section_by_name(".note").iter_notes():
            yield from msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]


def _iree_build(imported: Path, flags: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            usage = measured(
                "iree-compile",
                imported,
                *flags,
                f"-o={folder / 'module.vmfb'}",
                f"--iree-hal-dump-executable-binaries-to={folder}",
                "--iree-scheduling-dump-statistics-format=json",
                f"--iree-scheduling-dump-statistics-file={folder / 'statistics.json'}",
            )
        except CommandError as problem:
            lines = str(problem).splitlines()
            cause = next((line for line in lines if "error: " in line), lines[0])
            return {"flags": flags, "failure": cause.split("error: ")[-1][:200]}
        statistics = json.loads((folder / "statistics.json").read_text())
        kernels = [kernel for path in folder.glob("*.hsaco") for kernel in _kernels_in(path)]
    execution = statistics["stream-aggregate"]["execution"]
    # IREE's counts include work that it does once, at load.
    each_run = [kernel for kernel in kernels if "initializer" not in kernel[".name"]]
    launches = sum(execution[f"{kind}-count"] for kind in ("dispatch", "fill", "copy"))
    return {
        "flags": flags,
        "launches": launches - (len(kernels) - len(each_run)),
        "workspace_and_outputs": execution["transient-memory-size"],
        "kernels": len(each_run),
        "kernels_at_load": len(kernels) - len(each_run),
        "spilling": [x[".name"] for x in each_run if x[".private_segment_fixed_size"]],
        "compile_seconds": usage.cpu_seconds,
    }


def _iree_builds(source: Source, route: str) -> Iterator[tuple[str, Result]]:
    """Targets and builds. `route` is how a model becomes f16, and empty for other workloads."""
    with tempfile.TemporaryDirectory() as scratch:
        imported, seconds = _imported(source, route == "converted", Path(scratch))
        for arch in TARGETS:
            flags = [*FLAGS, f"--iree-rocm-target={arch}", *[DEMOTE] * (route == "demoted")]
            builds = [_iree_build(imported, [*flags, *extra]) for extra in ((), FUSIONS.values())]
            if "failure" in builds[1] and "failure" not in builds[0]:
                builds += [_iree_build(imported, [*flags, extra]) for extra in FUSIONS.values()]
            for build in builds:
                yield arch, build | {"route": route, "import_seconds": seconds}


def with_iree(source: Source) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {arch: [] for arch in TARGETS}
    for route in ("demoted", "converted") if source.model else ("",):
        for arch, build in _iree_builds(source, route):
            results[arch].append(build)
    return results


def with_rocfuse(source: Source) -> dict[str, Result]:
    flags = source.model.flags("f16") if source.model else []
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "program.rocfuse"
        return {arch: compiled(source.path, program, f"--arch={arch}", *flags) for arch in TARGETS}


def _less_outputs(build: Result, ours: Result) -> Result:
    """IREE counts outputs as workspace. A model's are f16 there, and stay f32 with rocfuse."""
    if "failure" in build:
        return build
    outputs = ours["outputs"] // 2 if build["route"] else ours["outputs"]
    return build | {"workspace": build["workspace_and_outputs"] - outputs}


def _cells(builds: list[Result]) -> list[str]:
    """Launches, workspace, spills and time, each from the build that does best on it."""
    if not (builds := [build for build in builds if "failure" not in build]):
        return ["fails", "-", "-", "-"]
    tidiest = min(builds, key=lambda build: len(build["spilling"]))
    return [
        str(min(build["launches"] for build in builds)),
        mebibytes(min(build["workspace"] for build in builds)),
        f"{len(tidiest['spilling'])} of {tidiest['kernels']}",
        f"{min(build['compile_seconds'] for build in builds):.1f}",
    ]


def _variant(build: Result) -> str:
    fusions = (name for name, flag in FUSIONS.items() if flag in build["flags"])
    return ", ".join(filter(None, ["O3", build["route"], *fusions]))


def print_results(results: dict[str, Result]) -> None:
    figures = ("Launches", "Workspace, MiB", "Kernels with scratch", "Compile, CPU s")
    fusions = " and ".join(f"`{flag}` ({name})" for name, flag in FUSIONS.items())
    print(
        f"IREE gets `{' '.join(FLAGS)}`, with and without {fusions}. It gets each model both "
        f"with `{DEMOTE}` (demoted) and as an f16 file from onnxruntime's converter (converted). "
        "Each column shows the best of those builds. Workspace leaves outputs out. rocfuse's "
        "time includes reading the ONNX file; IREE's import comes on top of its own.\n"
    )
    builds = []
    for arch in TARGETS:
        rows = []
        for name, sides in results.items():
            ours = sides["rocfuse"][arch]
            theirs = [_less_outputs(build, ours) for build in sides["iree"][arch]]
            pairs = zip(_cells([ours]), _cells(theirs))
            importing = min(build["import_seconds"] for build in theirs)
            rows.append([name, *map(" / ".join, pairs), f"{importing:.1f}"])
            builds += [(name, arch, build) for build in theirs]
        print_table([f"{arch}: rocfuse / IREE", *figures, "IREE's import, CPU s"], rows)
    print_table(
        ["IREE's builds", "Target", "Build", *figures],
        ([name, arch, _variant(x), *_cells([x])] for name, arch, x in builds if x["route"]),
        labels=3,
    )
    for name, arch, build in builds:
        if "failure" in build:
            print(f"- IREE fails on {name} for {arch} ({_variant(build)}): {build['failure']}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("models", type=Path, help="the folder of ONNX files")
    parser.add_argument("--stored", type=Path, help="take IREE's side from an earlier --json")
    options = parser.parse_args()
    stored = json.loads(options.stored.read_text()) if options.stored else None
    results: dict[str, Result] = {}
    iree_version = stored["iree"] if stored else version("iree-base-compiler")
    report = {"iree": iree_version, "iree_is_stored": bool(stored), "workloads": results}
    with tempfile.TemporaryDirectory() as scratch:
        sources = [
            Source(model.name, model.path(options.models), model)
            for model in MODELS
            if is_chosen(options, model.name, "models")
        ]
        for workload in streaming.WORKLOADS:
            if is_chosen(options, workload.name, workload.group):
                onnx.save(as_onnx(workload), path := Path(scratch) / f"{workload.name}.onnx")
                sources.append(Source(workload.name, path))
        if stored and (missing := {x.name for x in sources} - set(stored["workloads"])):
            parser.error(f"{options.stored} has no results for {', '.join(sorted(missing))}")
        for source in sources:
            print(source.name, file=sys.stderr, flush=True)
            iree = stored["workloads"][source.name]["iree"] if stored else with_iree(source)
            results[source.name] = {"iree": iree, "rocfuse": with_rocfuse(source)}
            save(options, report)
    when = "stored results of an earlier run" if stored else "compiled in the same run"
    print(f"IREE {iree_version}: {when}.\n")
    print_results(results)


if __name__ == "__main__":
    main()
