"""Check every kernel against the reference, on the simulator."""

import argparse
from typing import TYPE_CHECKING

from rocfuse.support.imports import require_mlir
from rocfuse.tools.commands import tensors
from rocfuse.tools.commands.model import add_model_arguments, add_weights_flag, load_or_compile
from rocfuse.tools.display import counted, print_table, printable

if TYPE_CHECKING:
    from rocfuse.checking.check import LaunchResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_weights_flag(parser)
    tensors.add_input_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    require_mlir("checking")
    from rocfuse.checking.check import check, first_failure

    program = load_or_compile(arguments)
    inputs = tensors.gather_inputs(arguments, program, allow_random=True)
    results, rows = check(program, inputs, arguments.seed or 0), []
    manifest = program.planner.at(tensors.values_of(program, inputs)).manifest
    verdicts = [(result.kernel, _verdict(result)) for result in results]
    if not program.planner.has_stages:  # or only a run could tell which launches follow a fault
        verdicts += ((x.kernel, "not reached") for x in manifest.launches[len(results) :])
    for number, (kernel, verdict) in enumerate(verdicts):
        rows.append((number, kernel, manifest.kernels[kernel].kind, verdict))
    print_table((">#", "kernel", "kind", "result"), rows)
    if (wrong := first_failure(results)) is not None:
        print(f"First to differ: launch {results.index(wrong)}, {printable(wrong.failure or '')}")
        return 1
    print(f"{counted(len(results), 'launch')} for {manifest.arch}: all match the reference.")
    return 0


def _verdict(result: "LaunchResult") -> str:
    if not result.passed:
        return "FAULT" if result.mismatch is None else "DIFFERS"
    if result.unconstrained:
        return f"ok, but {result.unconstrained} of {result.elements} values could be anything"
    return "ok"
