"""The selftest's report, as JSON data."""

import importlib
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rocfuse.checking.selftest.bundle import BundleIndex
from rocfuse.checking.selftest.verdict import Verdict
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.support.version import VERSION

_VERSION_CALLS = {
    "hip": ("rocm.bindings.hip", "hipRuntimeGetVersion"),
    "cuda": ("cuda.bindings.driver", "cuDriverGetVersion"),
}


def report(
    index: BundleIndex, device: str, gpu: Driver | None, verdicts: Sequence[Verdict]
) -> dict[str, Any]:
    counts = Counter(verdict.status for verdict in verdicts)
    return {
        "rocfuse": VERSION,
        "compiled_by": index.compiler,
        "arch": index.arch,
        "gpu": None if gpu is None else {"name": gpu.name, "arch": gpu.arch},
        "driver": {"name": device, "version": None if gpu is None else _driver_version(device)},
        "system": platform.platform(),
        "python": platform.python_version(),
        "totals": {status: counts[status] for status in ("passed", "failed", "error")},
        "cases": [asdict(verdict) for verdict in verdicts],
    }


def _driver_version(device: str) -> int | None:
    """The number that the driver gives, such as 12080 for CUDA 12.8."""
    bindings, function = _VERSION_CALLS[device]
    status, version = getattr(importlib.import_module(bindings), function)()
    return None if int(status) else int(version)
