"""Say which linker, device libraries and GPU were found, and try them.

The exit status is 1 if something is there but broken, or if this machine can neither compile nor
run a program.
"""

import argparse

from rocfuse.tools.diagnosis import findings
from rocfuse.tools.display import printable

_ABILITIES = {
    "compile for AMD": {"MLIR bindings", "linker", "device libraries", "trial"},
    "compile for NVIDIA": {"MLIR bindings", "ptxas"},
    "simulate": {"MLIR bindings"},
    "run on AMD": {"HIP runtime", "AMD GPU", "trial on AMD"},
    "run on NVIDIA": {"NVIDIA GPU", "trial on NVIDIA"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: argparse.Namespace) -> int:
    states = {}
    for finding in findings():
        # Line by line, so that if a driver hangs or crashes, the last line shows which.
        detail = printable(" ".join(finding.detail.splitlines()))
        print(f"{finding.part:17} {finding.state:7} {detail}", flush=True)
        states[finding.part] = finding.state
    lacking = {part for part, state in states.items() if state != "ok"}
    abilities = [ability for ability, needs in _ABILITIES.items() if not needs & lacking]
    print(f"\nThis machine can: {', '.join(abilities) or 'only load and explain programs'}.")
    return int("BROKEN" in states.values() or not abilities)
