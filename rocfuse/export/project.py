"""The files of an export: the model's own, and those that are the same for every model."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path

from rocfuse.export.buffers import element_name
from rocfuse.export.coverage import require_covered
from rocfuse.export.folder import filling
from rocfuse.export.host import HostPrinter, spelled
from rocfuse.export.kernels import Kernels
from rocfuse.export.text import comment
from rocfuse.export.weights import write_weights
from rocfuse.runtime.program import Program
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType
from rocfuse.types.seeds import SEED

MOST_NAME_CHARACTERS = 40
_HEADERS = ("rocfuse.h", "rocfuse_tables.h")
_SHARED = (*_HEADERS, "rocfuse.c", "example.c", "CMakeLists.txt")


def name_from(text: str) -> str:
    """A name for an export, made from that of a file."""
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    return (name if name[:1].isalpha() else f"m{name}")[:MOST_NAME_CHARACTERS].rstrip("_")


def export(program: Program, folder: Path, name: str) -> list[Path]:
    """Write the export, and return its files. Its own files and symbols start with `NAME_model`.

    No keyword, standard header or name in rocfuse.c ends so, and so any name is safe.
    """
    if not re.fullmatch(rf"[A-Za-z]\w{{0,{MOST_NAME_CHARACTERS - 1}}}", name, re.ASCII):
        raise Error(
            f"the name {name!r} must be a letter, and then letters, digits or underscores, "
            f"{MOST_NAME_CHARACTERS} in all at most"
        )
    contents, manifest = program.contents(), program.manifest
    require_covered(manifest)
    if manifest.persistent is not None:
        note = "C has no persistent launches, so the export launches each phase by itself"
        warnings.warn(note, stacklevel=1)
    name += "_model"
    names = [f"{name}.h", f"{name}.c", f"{name}_code.c", f"{name}.weights", *_SHARED]
    shared = {x: (resources.files(__package__) / "c" / x).read_text("ascii") for x in _SHARED}
    layout = hashlib.sha256("".join(shared[x] for x in _HEADERS).encode()).hexdigest()[:8]
    with filling(folder, names) as draft:
        with (draft / f"{name}.weights").open("wb") as stream:
            weights = write_weights(stream, contents)
        kernels = Kernels(manifest, name)
        printer = HostPrinter(manifest, program.planner, kernels, weights)
        _write(draft / f"{name}.c", _source(name, layout, printer))
        _write(draft / f"{name}_code.c", _code(kernels))
        _write(draft / f"{name}.h", _header(program, name))
        for file, text in shared.items():
            _write(draft / file, [text.replace("@NAME@", name).replace("@LAYOUT@", layout)[:-1]])
    return [folder / file for file in names]


def _write(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="ascii", newline="\n") as stream:
        stream.writelines(line + "\n" for line in lines)


def _source(name: str, layout: str, printer: HostPrinter) -> Iterator[str]:
    yield "/* The host program, written by rocfuse export. rocfuse_tables.h explains its tables. */"
    yield f'\n#define RF_SHORT_NAMES\n#include "rocfuse_tables.h"\n#include "{name}.h"\n'
    yield f'_Static_assert(RF_LAYOUT == 0x{layout}u, "export every model with one rocfuse");'
    yield from (f"\n{part}" for part in printer.definitions(name, layout) if part)


def _code(kernels: Kernels) -> Iterator[str]:
    yield "/* The kernels' code, as little-endian words, written by rocfuse export. */\n"
    yield "#include <stdint.h>\n"
    yield from kernels.definitions()


def _header(program: Program, name: str) -> Iterator[str]:
    yield comment(f"A model for {program.manifest.arch}, written by rocfuse export.")
    yield f'\n#ifndef {name}_H\n#define {name}_H\n\n#include "rocfuse.h"\n'
    yield '#ifdef __cplusplus\nextern "C" {\n#endif\n'
    yield from _described("input", program.inputs)
    if SEED in program.planner.inputs:
        yield comment("One more input, a ROCFUSE_I64 scalar, may give the seed.")
    yield from _described("output", program.outputs)
    yield from _described("state", states := program.planner.state.types)
    for symbol, (least, _, most) in program.symbols.items():
        yield comment(f"{symbol} is from {least} to {most}")
    sides = {"inputs": program.inputs, "outputs": program.outputs, "states": states}
    counts = ", ".join(f"{name}_{side} = {len(tensors)}" for side, tensors in sides.items())
    yield f"enum {{ {counts} }};\n\nextern const rocfuse_program {name};\n"
    yield "#ifdef __cplusplus\n}\n#endif\n\n#endif"


def _described(role: str, tensors: Mapping[str, TensorType]) -> Iterator[str]:
    for number, (name, x) in enumerate(tensors.items()):
        type = f"{element_name(x.dtype)} {spelled(x.shape)}"
        yield f"{comment(f'{role} {number}: {name}')} {comment(type)}"
