"""A run's inputs from .npy files, and its outputs to an .npz file.

The .npy format has no name for bf16. Such tensors are written as f32, which loses nothing, and are
read from f32 or from the two opaque bytes that `numpy.save` makes of them.
"""

import argparse
import re
import warnings
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from rocfuse.checking.inputs import random_inputs
from rocfuse.runtime.arguments import host_array, listed
from rocfuse.runtime.program import Program
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.tools.arguments import NUMBER, add_repeated_flag, parse_named
from rocfuse.tools.npy import read_npy, reading_npy
from rocfuse.types.arrays import widened
from rocfuse.types.datatypes import Array, DType, TensorType
from rocfuse.types.extents.symbolic import of
from rocfuse.types.seeds import without_seed

_LONGEST_KEY = 4000
"""Even in UTF-8, it then fits the name of a member."""
_UNSAFE = re.compile(r"^/|^[A-Za-z]:|[\\\0]|(^|/)\.{0,2}/")
"""What could lead out of the folder that the file is unpacked in, or onto another member."""


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add_repeated_flag(parser, "--input", "NAME=FILE.npy", "the value of one input")
    parser.add_argument(
        "--seed", type=seed, help="for random inputs, where it is 0 by default, and random ops"
    )
    add_at_flag(parser)


def add_at_flag(parser: argparse.ArgumentParser) -> None:
    add_repeated_flag(parser, "--at", "SYMBOL=N", "a symbol's value, in place of its typical one")


def parse_values(flags: Sequence[str]) -> dict[str, int]:
    named = parse_named("--at", flags, NUMBER, "a symbol and a number, such as seq=61")
    return {name: int(text) for name, text in named.items()}


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**64:
        raise ValueError(text)
    return int(text)


def gather_inputs(
    arguments: argparse.Namespace, program: Program, allow_random: bool
) -> dict[str, Array]:
    """With `allow_random`, this also fills the Program's state. Otherwise that stays empty."""
    planner = program.planner
    types, asked = without_seed(planner.inputs), parse_values(arguments.at)
    paths = given_paths(arguments.input, types)
    missing = {name: tensor for name, tensor in types.items() if name not in paths}
    if missing and not allow_random:
        wanted = ", ".join(f"{name!r} ({tensor})" for name, tensor in missing.items())
        raise Error(f"no value for {wanted}: give --input NAME=FILE.npy for each, or --random")
    given = {name: _read(path, name, types[name]) for name, path in paths.items()}
    shown = {n: m for x in given for n, m in zip(types[x].shape, given[x].shape)}
    values = {name: shown[of(x)] for name, x in planner.symbols.items() if of(x) in shown} | asked
    if missing or asked:
        types = planner.at(values).inputs
    if allow_random and planner.state.forms:
        kept = {name: x.at(values).typical for name, x in program.state.types.items()}
        program.state.write(random_inputs(kept, (arguments.seed or 0) + 1))
    inputs = given | random_inputs({name: types[name] for name in missing}, arguments.seed or 0)
    inputs = planner.broadcast(inputs) or inputs
    found = values_of(program, inputs)
    for name, value in asked.items():
        if name not in found:
            raise Error(f"--at cannot give {name}, since the inputs' data decides it")
        if found[name] != value:
            raise Error(f"--at gives {name} = {value}, but the inputs have {name} = {found[name]}")
    return inputs


def values_of(program: Program, inputs: Mapping[str, Array]) -> Mapping[str, int]:
    planner, shapes = program.planner, {name: array.shape for name, array in inputs.items()}
    return program.state.solve(planner, shapes) if planner.state.forms else planner.solve(shapes)


def given_paths(flags: Sequence[str], names: Collection[str]) -> dict[str, Path]:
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
    array = read_npy(path)
    with reading_npy(path):
        is_nameless = tensor.dtype is DType.BF16 or tensor.dtype.is_fp8
        # One opaque byte could be any of the 8-bit floats, so it is not taken for one.
        if tensor.dtype is DType.BF16 and array.dtype == np.dtype("V2"):
            array = array.view(tensor.dtype.numpy)
        elif is_nameless and array.dtype.type is np.float32:
            with np.errstate(all="ignore"):
                array = array.astype(tensor.dtype.numpy)
        elif tensor.dtype.is_sub_byte and array.dtype == tensor.dtype.byte.numpy:
            if (array.astype(tensor.dtype.numpy).astype(array.dtype) != array).any():
                raise Error(f"input {name!r} has a value that {tensor.dtype} cannot hold")
            array = array.astype(tensor.dtype.numpy)
        return host_array(array, tensor, f"input {name!r}")


def plain(array: Array) -> Array:
    """Convert to a type that NumPy has by itself."""
    return array if array.dtype.type.__module__ == "numpy" else widened(array)


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    keys = _keys(arrays)
    # `numpy.savez` takes names as keywords, and so cannot have an array called "file".
    with files.replacing(path, "results") as stream, zipfile.ZipFile(stream, "w") as archive:
        for key, array in zip(keys, arrays.values()):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain(array), allow_pickle=False)


def _keys(names: Collection[str]) -> list[str]:
    """Name each array for `numpy.load`. A model chooses the names, so some are escaped."""
    taken, keys = {*names, *(f"{name}.npy" for name in names)}, []
    for name in names:
        # `numpy.load` gives `y` for "y.npy", since that is the name of its member.
        is_shadowed = name.endswith(".npy") and name.removesuffix(".npy") in names
        key = name
        if is_shadowed or _UNSAFE.search(name) or len(name) > _LONGEST_KEY:
            key = quote(name, safe="").replace(".", "%2E")[:_LONGEST_KEY]
            while key in taken or f"{key}.npy" in taken:
                key += "_"
            taken.add(key)
            warnings.warn(f"the output {name!r} is saved as {key!r}", stacklevel=1)
        keys.append(key)
    return keys
