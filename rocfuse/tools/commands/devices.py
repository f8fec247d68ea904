"""The `--device` flag, and finding out which GPU the machine has."""

import argparse
import re

from rocfuse.runtime.gpu import devices
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.support.errors import Error
from rocfuse.tools.commands.model import DEFAULT_ARCH


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("hip", "cuda", "sim"),
        help="by default the GPU; sim is the kernel simulator, on the CPU",
    )


def present_gpu(device: str | None) -> Driver:
    """If no `device` is named, an AMD GPU comes first."""
    if device is not None:
        return devices.open_driver(device)
    reasons = []
    for name in ("hip", "cuda"):
        try:
            return devices.open_driver(name)
        except Error as problem:
            reasons.append(problem.message.rpartition("; ")[0])  # each ends in the same advice
    raise Error(f"found no GPU; --device sim needs none. Tried AMD: {'. NVIDIA: '.join(reasons)}")


def arch_for(device: str | None) -> str:
    """Choose the target when no `--arch` is given."""
    if device == "sim":
        return DEFAULT_ARCH
    arch = present_gpu(device).arch
    # PTX runs on every later GPU too.
    if (nvidia := re.fullmatch(r"sm_(\d+)", arch)) and int(nvidia[1]) >= 80:
        return "sm_90" if int(nvidia[1]) >= 90 else "sm_80"
    return arch
