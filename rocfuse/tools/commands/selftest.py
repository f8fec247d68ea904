"""Run a wide set of kernels on this machine's GPU, against the reference."""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from rocfuse.checking.selftest.bundle import Bundle, BundleIndex, write
from rocfuse.checking.selftest.report import report
from rocfuse.checking.selftest.runner import run_cases
from rocfuse.checking.selftest.verdict import Verdict
from rocfuse.runtime.gpu.devices import arch_for, check_architecture, driver_name, present_gpu
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.support.imports import require_mlir
from rocfuse.targets.architectures import architecture
from rocfuse.tools.arguments import add_repeated_flag
from rocfuse.tools.commands.devices import add_device_flag
from rocfuse.tools.display import counted, print_table, printable, size, with_progress

_DEFAULT_REPORT = Path("rocfuse-selftest.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    halves = parser.add_mutually_exclusive_group()
    halves.add_argument(
        "--prepare", metavar="FILE", type=Path, help="only compile, to a bundle; needs no GPU"
    )
    halves.add_argument(
        "--bundle", metavar="FILE", type=Path, help="run a prepared bundle; needs no MLIR"
    )
    parser.add_argument("--arch", help="the target, as rocminfo prints it; by default the GPU's")
    add_device_flag(parser)
    add_repeated_flag(
        parser, "--only", "PATTERN", "take the cases with this in their name; * and ? are wildcards"
    )
    parser.add_argument(
        "-o", dest="output", metavar="REPORT", type=Path, help=f"by default {_DEFAULT_REPORT}"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.prepare is not None:
        return _prepare_only(arguments)

    output = arguments.output or _DEFAULT_REPORT
    if arguments.bundle is not None:
        if arguments.arch is not None:
            raise Error("--arch is for compiling, and a bundle is already compiled")
        bundle = Bundle(arguments.bundle)
        files.claim(output, "report")
        device, gpu = _open(bundle.index.arch, arguments.device)
        return _run_bundle(bundle, arguments.only, device, gpu, output)
    arch = architecture(arguments.arch or arch_for(arguments.device)).name
    device, gpu = _open(arch, arguments.device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "selftest.zip"
        _prepare(path, arch, arguments.only)
        return _run_bundle(Bundle(path), [], device, gpu, output)


def _prepare_only(arguments: argparse.Namespace) -> int:
    if arguments.device is not None or arguments.output is not None:
        raise Error("--prepare runs nothing, so it takes neither --device nor -o")
    if arguments.arch is None:
        raise Error("--prepare needs the target: give --arch, such as --arch gfx942")
    path, index = arguments.prepare, _prepare(arguments.prepare, arguments.arch, arguments.only)
    broken = [entry for entry in index.cases if entry.failure is not None]
    for entry in broken:
        print(printable(f"ERROR {entry.name}: {entry.failure}"))
    cases = counted(len(index.cases), "case")
    print(f"{path}: {cases} for {index.arch}, {size(path.stat().st_size)}")
    return 1 if broken else 0


def _prepare(path: Path, arch: str, patterns: Sequence[str]) -> BundleIndex:
    require_mlir("a selftest without --bundle")
    from rocfuse.checking.selftest.catalogue import catalogue
    from rocfuse.checking.selftest.recipe import compile_case

    target = architecture(arch)
    recipes = catalogue(target)
    names = _selected(list(recipes), patterns)
    trials = ((name, compile_case(recipes[name], target.name)) for name in names)
    return write(path, target.name, with_progress(trials, len(names), "Compiling"))


def _selected(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, f"*{pattern}*")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            groups = ", ".join(dict.fromkeys(map(_group, names)))
            raise Error(f"no case matches {pattern!r}; the groups are {groups}")
    return [name for name in names if any(matches(name, p) for p in patterns or ["*"])]


def _group(name: str) -> str:
    return name.partition("/")[0]


def _open(arch: str, device: str | None) -> tuple[str, Driver | None]:
    """Finds a missing or unsuitable GPU once, before it can fail every case."""
    architecture(arch)
    if device == "sim":
        require_mlir("the simulator")
        return device, None
    device = driver_name(arch, device)
    gpu = present_gpu(device)
    check_architecture(gpu, arch)
    return device, gpu


def _run_bundle(
    bundle: Bundle, patterns: Sequence[str], device: str, gpu: Driver | None, output: Path
) -> int:
    chosen = set(_selected([entry.name for entry in bundle.index.cases], patterns))
    entries = [entry for entry in bundle.index.cases if entry.name in chosen]
    if not entries:
        raise Error("the bundle has no cases", str(bundle.path))
    # Opened first, so that a path that cannot be written does not cost a whole run.
    with (
        files.replacing(output, "report") as stream,
        closing(run_cases(bundle, entries, device)) as running,
    ):
        verdicts = list(with_progress(running, len(entries), "Running"))
        stream.write(json.dumps(report(bundle.index, device, gpu, verdicts), indent=1).encode())
    _print_verdicts(verdicts)
    passed = sum(verdict.status == "passed" for verdict in verdicts)
    where = "the simulator" if gpu is None else f"{gpu.name} ({device})"
    cases = counted(len(verdicts), "case")
    print(f"{passed} of {cases} for {bundle.index.arch} passed on {where}. Report: {output}")
    return 0 if passed == len(verdicts) else 1


def _print_verdicts(verdicts: Iterable[Verdict]) -> None:
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[_group(verdict.name)].append(verdict)
        if verdict.status != "passed":
            print(printable(f"{verdict.status.upper()} {verdict.name}"))
            for message in verdict.messages:
                print(f"    {printable(message)}")
    print_table(
        ("group", ">cases", ">passed", ">launches", ">values"),
        (
            (
                name,
                len(group),
                sum(verdict.status == "passed" for verdict in group),
                sum(verdict.launches for verdict in group),
                f"{sum(verdict.values for verdict in group):,}",
            )
            for name, group in groups.items()
        ),
    )
