"""rocfuse: a fusion compiler for AMD GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from rocfuse.support import version as version
from rocfuse.support.errors import Error

if TYPE_CHECKING:
    from rocfuse.driver.compiler import compile
    from rocfuse.runtime.program import Program, load
    from rocfuse.tuning.tuner import tune

__all__ = ["Error", "Program", "compile", "load", "tune"]

# Imported on first use, so that loading and running a Program needs neither MLIR nor ONNX.
_HOMES = {
    "compile": "rocfuse.driver.compiler",
    "load": "rocfuse.runtime.program",
    "Program": "rocfuse.runtime.program",
    "tune": "rocfuse.tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rocfuse' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
