"""A run's inputs from .npy files, and its outputs to an .npz file.

The .npy format has no name for bf16. Such tensors are written as f32, which loses nothing, and are
read from f32 or from the two opaque bytes that `numpy.save` makes of them.
"""

import argparse
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from rocfuse import files
from rocfuse.checking.inputs import random_inputs
from rocfuse.datatypes import Array, DType, TensorType
from rocfuse.errors import Error
from rocfuse.runtime.arguments import host_array, listed

_MALFORMED = (
    EOFError,
    OverflowError,
    RecursionError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="the value of one input; may be repeated",
    )
    parser.add_argument("--seed", type=seed, help="for random inputs; by default 0")


def seed(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def gather_inputs(
    arguments: argparse.Namespace, types: Mapping[str, TensorType], allow_random: bool
) -> dict[str, Array]:
    paths = _paths(arguments.input, types)
    missing = {name: tensor for name, tensor in types.items() if name not in paths}
    if missing and not allow_random:
        wanted = ", ".join(f"{name!r} ({tensor})" for name, tensor in missing.items())
        raise Error(f"no value for {wanted}: give --input NAME=FILE.npy for each, or --random")
    given = {name: _read(path, name, types[name]) for name, path in paths.items()}
    return given | random_inputs(missing, arguments.seed or 0)


def _paths(flags: Sequence[str], names: Collection[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for flag in flags:
        if "=" not in flag:
            raise Error(f"--input takes a name and a file, such as x=x.npy, not {flag!r}")
        # Both a name and a path may hold an equals sign.
        name = max((n for n in names if flag.startswith(f"{n}=")), key=len, default=None)
        if name is None:
            raise Error(f"there is no input {flag.partition('=')[0]!r}; there is {listed(names)}")
        if name in paths:
            raise Error(f"--input is given twice for {name!r}")
        paths[name] = Path(flag.removeprefix(f"{name}="))
    return paths


def _read(path: Path, name: str, tensor: TensorType) -> Array:
    try:
        with path.open("rb") as stream:
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
        if tensor.dtype is DType.BF16 and array.dtype == np.dtype("V2"):
            array = array.view(DType.BF16.numpy)
        elif tensor.dtype is DType.BF16 and array.dtype.type is np.float32:
            with np.errstate(all="ignore"):
                array = array.astype(DType.BF16.numpy)
        return host_array(array, tensor, f"input {name!r}")
    except Error as problem:
        message = problem.message
    except OSError as problem:
        message = f"cannot read the file: {problem.strerror or problem}"
    except _MALFORMED as problem:
        message = f"not a .npy file of numbers: {problem}"
    raise Error(message, str(path))


def plain(array: Array) -> Array:
    """In a type that NumPy has by itself."""
    return array.astype(np.float32) if array.dtype == DType.BF16.numpy else array


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # `numpy.savez` takes names as keywords, and so cannot have an array called "file".
    with files.replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain(array), allow_pickle=False)
