"""Which copy of the HIP runtime library the bindings use.

PyTorch's wheels bring a copy of their own. Two copies in a process each have their own queues, so
work that is launched through one is not ordered with the other's.
"""

import ctypes
import functools
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from rocfuse.support.errors import Error

LEAST_VERSION = (6, 3)
"""The oldest ROCm version that rocfuse is tested against."""


@functools.cache
def attach(api: Any) -> ctypes.CDLL:
    """Makes the bindings use the copy that the process has loaded already, if there is one."""
    paths: Any = importlib.import_module("rocm.bindings.util.paths")
    search = paths.get_library_path
    # Of several, PyTorch's has the tensors and the streams that a run is given.
    copies = sorted(_mapped_copies(), key=lambda copy: "torch" not in Path(copy).parts)
    path = os.fsencode(copies[0]) if copies else search("amdhip64")
    # The bindings have no way to be given a path, and ask for one at their first call.
    paths.get_library_path = lambda name, *rest: path if name == "amdhip64" else search(name, *rest)
    try:
        api.hipRuntimeGetVersion()
        _copies_after.cache_clear()
        return ctypes.CDLL(os.fsdecode(path))
    except (OSError, RuntimeError) as problem:
        # The bindings quote the path and the loader's reason as Python bytes.
        reason = re.sub(r"^failed to dlopen .*?: b['\"](.*)['\"]$", r"\1", str(problem))
        raise Error(
            f"the HIP runtime library, libamdhip64, cannot be loaded ({reason}): "
            "install ROCm, or set ROCM_PATH to where it is"
        ) from None
    finally:
        paths.get_library_path = search


def loaded_copies() -> tuple[str, ...]:
    """The paths of the loaded copies. This is quick enough to call at every run."""
    return _copies_after(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _copies_after(imports: int) -> tuple[str, ...]:
    """The answer is cached by the number of imports, since imports load the libraries."""
    return _mapped_copies()


def _mapped_copies() -> tuple[str, ...]:
    mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return tuple(sorted(set(re.findall(r" (/.*/libamdhip64[^/\s]*)$", mappings, re.MULTILINE))))
