"""Compile the same ONNX files with rocfuse and with IREE, and compare what comes out. Needs no GPU.

    python benchmarks/beside_iree.py MODELS --json both.json
    python benchmarks/beside_iree.py MODELS --stored both.json    compile with rocfuse only

MODELS is a folder made by export_models.py. The models are compiled in f16, and the elementwise and
reduction workloads in their own types. IREE compiles each file at O3, both with and without its
optional fusions, and each of its figures is the best that any of those builds reached.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgpack
import onnx
from elftools.elf.elffile import ELFFile
from real_models import MODELS, Model, compiled
from tables import is_chosen, mebibytes, new_parser, print_table, save
from usage import CommandError, measured
from workloads import streaming
from workloads.onnx_form import as_onnx

TARGETS = ("gfx942", "gfx1151")
FLAGS = ("--iree-hal-target-device=hip", "--iree-opt-level=O3")
DEMOTE = "--iree-input-demote-f32-to-f16"
FUSIONS = (
    "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
    "--iree-dispatch-creation-enable-fuse-horizontal-contractions",
)
_OLDEST_OPSET = 20
"""IREE reads only recent versions of many ops."""

Result = dict[str, Any]


@dataclass(frozen=True)
class Source:
    name: str
    path: Path
    model: Model | None = None


def _imported(source: Source, scratch: Path) -> tuple[Path, float]:
    """IREE's form of the file, and the time to make it. Pinning the extents is not timed."""
    path, flags = source.path, []
    proto = onnx.load(path, load_external_data=False)
    extents = [extent for x in proto.graph.input for extent in x.type.tensor_type.shape.dim]
    if source.model and any(extent.dim_param for extent in extents):
        proto = onnx.load(path)
        for x in proto.graph.input:
            for extent, size in zip(
                x.type.tensor_type.shape.dim, source.model.inputs[x.name].shape
            ):
                extent.dim_value = size
        onnx.save(proto, path := scratch / "pinned.onnx")
    if any(not x.domain and x.version < _OLDEST_OPSET for x in proto.opset_import):
        flags.append(f"--opset-version={_OLDEST_OPSET}")
    result = scratch / "imported.mlir"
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
        "workspace": execution["transient-memory-size"],
        "kernels": len(each_run),
        "kernels_at_load": len(kernels) - len(each_run),
        "spilling": [x[".name"] for x in each_run if x[".private_segment_fixed_size"]],
        "compile_seconds": usage.cpu_seconds,
    }


def with_iree(source: Source) -> dict[str, Result]:
    """By target."""
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        imported, seconds = _imported(source, Path(scratch))
        for arch in TARGETS:
            flags = [*FLAGS, f"--iree-rocm-target={arch}", *([DEMOTE] if source.model else [])]
            builds = [_iree_build(imported, [*flags, *extra]) for extra in ((), FUSIONS)]
            if "failure" in builds[-1]:
                builds += [_iree_build(imported, [*flags, extra]) for extra in FUSIONS]
            results[arch] = {"import_seconds": seconds, "builds": builds}
    return results


def with_rocfuse(source: Source) -> dict[str, Result]:
    flags = source.model.flags("f16") if source.model else []
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "program.rocfuse"
        return {arch: compiled(source.path, program, f"--arch={arch}", *flags) for arch in TARGETS}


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


def print_results(results: dict[str, Result]) -> None:
    figures = ("Launches", "Workspace, MiB", "Kernels with scratch", "Compile, CPU s")
    failures = []
    for arch in TARGETS:
        rows = []
        for name, sides in results.items():
            ours, iree = sides["rocfuse"][arch], sides["iree"][arch]
            pairs = zip(_cells([ours]), _cells(iree["builds"]))
            rows.append([name, *map(" / ".join, pairs), f"{iree['import_seconds']:.1f}"])
            failures += [(name, arch, build) for build in iree["builds"] if "failure" in build]
        print_table([f"{arch}: rocfuse / IREE", *figures, "IREE's import, CPU s"], rows)
    print(f"IREE's flags: `{' '.join(FLAGS)}`, and for the models `{DEMOTE}`.")
    print(f"Each of its figures is the better of with and without `{' '.join(FUSIONS)}`.")
    print("rocfuse's time includes reading the ONNX file; IREE's import comes on top of its own.")
    for name, arch, build in failures:
        extra = " ".join(flag for flag in build["flags"] if flag in FUSIONS) or "plain O3"
        print(f"- IREE fails on {name} for {arch} with {extra}: {build['failure']}")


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
