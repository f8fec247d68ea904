"""Find each kernel's fastest config, and keep it for later compiles."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from rocfuse.runtime.gpu.devices import arch_for
from rocfuse.support.errors import Error
from rocfuse.tools.commands.devices import add_device_flag
from rocfuse.tools.commands.model import (
    add_model_arguments,
    compile_options,
    is_program,
    load_or_compile,
    refuse_compile_flags,
)
from rocfuse.tools.display import counted, print_table, progress_bar, size
from rocfuse.tuning import bundle
from rocfuse.tuning.tuner import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.epilog = "In place of a model, give a bundle from --prepare to measure it without MLIR."
    parser.add_argument(
        "--space",
        choices=("quick", "full", "exhaustive"),
        help="how much to try; by default quick, or all that a bundle holds",
    )
    parser.add_argument(
        "--budget", metavar="SECONDS", type=float, help="stop then; measuring resumes later"
    )
    add_device_flag(parser)
    parser.add_argument(
        "--prepare", metavar="FILE", type=Path, help="only build, to a bundle; needs no GPU"
    )
    add_database_flag(parser)


def add_database_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--database", metavar="FILE", type=Path, help="in place of the one that compiles read"
    )


def run(arguments: argparse.Namespace) -> int:
    steps = ("budget", "device", "prepare", "database")
    options = {name: getattr(arguments, name) for name in steps}
    source, how = _source(arguments)
    with progress_bar() as progress:
        report = tune(source, space=arguments.space, progress=progress, **options, **how)
    if arguments.prepare is None:
        _print_results(report)
    else:
        built = [n for kernel in report["kernels"].values() if (n := kernel["candidates"])]
        what = f"{counted(sum(built), 'candidate')} of {counted(len(built), 'kernel')}"
        total = size(arguments.prepare.stat().st_size)
        print(f"{arguments.prepare}: {what} for {report['arch']}, {total}")
    if not report["complete"]:
        print("The budget ran out before the space did.")
    return 0


def _source(arguments: argparse.Namespace) -> tuple[object, dict[str, Any]]:
    """What to tune, and how to compile it if `tune` may have to do that again."""
    if bundle.FORMAT.recognizes(arguments.model):
        refuse_compile_flags(arguments, "a bundle")
        return arguments.model, {}
    may_ask_gpu = arguments.prepare is None and arguments.device != "sim"
    program = load_or_compile(
        arguments, (lambda: _gpu_arch(arguments.device)) if may_ask_gpu else None
    )
    if not may_ask_gpu or not arguments.model.is_file() or is_program(arguments.model):
        return program, {}
    options = compile_options(arguments, arch=program.manifest.arch)
    return arguments.model, options | {"cache": not arguments.no_cache}


def _gpu_arch(device: str | None) -> str:
    try:
        return arch_for(device)
    except Error:
        if device is not None:
            raise
        raise Error("found no GPU, so give the target with --arch, such as --arch gfx942") from None


def microseconds(seconds: float | None) -> str:
    return f"{seconds * 1e6:.2f}" if seconds else "-"


def brief(config: str, default: str) -> str:
    """Leave out the many keys of a tiled config that are the same in the default."""
    if config == default:
        return "the default"
    if not config.startswith(("gemm:", "attn:")):
        return config
    changed = set(config.split(",")) - set(default.split(","))
    return ",".join(key for n, key in enumerate(config.split(",")) if n < 3 or key in changed)


def _print_results(report: dict[str, Any]) -> None:
    kernels = report["kernels"]
    print_table(
        ("kernel", "computes", ">tried", ">default µs", ">tuned µs", "origin", "config"),
        (
            (
                name,
                x["summary"],
                sum(x["tried"].values()),
                microseconds(x["default_seconds"]),
                microseconds(x["seconds"]),
                x["config_origin"],
                brief(x["perf_config"], x["default_config"]),
            )
            for name, x in kernels.items()
        ),
    )
    statuses = sum((Counter(x["tried"]) for x in kernels.values()), Counter[str]())
    tally = ", ".join(f"{status} {count}" for status, count in statuses.most_common())
    tried = f"Tried {counted(statuses.total(), 'new candidate')} on the {report['device']}"
    print(f"{tried}: {tally}." if tally else f"{tried}.")
    if timed := [x for x in kernels.values() if x["default_seconds"] and x["launches"]]:
        before, after = (
            microseconds(sum(x[time] * x["launches"] for x in timed))
            for time in ("default_seconds", "seconds")
        )
        which = "Typical" if any(x["timed_at"] for x in timed) else "All"
        print(f"{which} launches of the kernels with times: {before} µs untuned, {after} µs tuned.")
    if fusion := report.get("fusion"):
        times = ", ".join(f"{microseconds(x)} µs as {n}" for n, x in fusion["seconds"].items())
        print(f"The whole model: {times}. Compiles will use {fusion['chosen']}.")
    print(f"Entries for {report['arch']} with {report['compute_units']} CUs: {report['database']}")
