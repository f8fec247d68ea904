"""One back end for each vendor: its instructions, and its way from a kernel to a binary."""

from functools import cache

from rocfuse.lowering.backends.amd import Amd
from rocfuse.lowering.backends.backend import Backend
from rocfuse.lowering.backends.nvidia import Nvidia
from rocfuse.targets.architectures import Architecture


@cache
def backend_for(target: Architecture) -> Backend:
    return Amd(target) if target.is_amd else Nvidia(target)
