"""Reading the .npy files that a command line names."""

from contextlib import AbstractContextManager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from rocfuse.support import files
from rocfuse.support.errors import reading
from rocfuse.types.datatypes import Array

_MALFORMED = (
    EOFError,
    OverflowError,
    RecursionError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


def reading_npy(path: Path) -> AbstractContextManager[None]:
    """What goes wrong in the block becomes an Error at `path`."""
    return reading(path, _MALFORMED, "not a .npy file of numbers")


def read_npy(path: Path) -> Array:
    files.protect(path, "input")
    with reading_npy(path), path.open("rb") as stream:
        array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    return array
