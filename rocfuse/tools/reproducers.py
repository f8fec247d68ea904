"""A reproducer is a module with the pipeline to run on it, in the format of `mlir-opt`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rocfuse.dialects.syntax import printer
from rocfuse.mlir import ir
from rocfuse.support import files
from rocfuse.support.errors import Error, reading
from rocfuse.tools import pipeline

_RESOURCE = re.compile(
    rb'mlir_reproducer:\s*+\{\s*+pipeline:\s*+"(?P<pipeline>(?:[^"\\\n]|\\.)*+)"'
    rb"(?P<settings>[\w\s:,]*+)\}"
)
_ESCAPE = re.compile(rb'\\(?:([0-9A-Fa-f]{2})|(["\\]))')


def write(path: str, module: ir.Module, stages: Sequence[pipeline.Stage], verifies: bool) -> None:
    text = str(ir.StringAttr.get(pipeline.to_text(stages), module.context))
    with files.replacing(path, "reproducer") as stream:
        printer.write_module(module, stream.write, debug_info=True)
        stream.write(
            "\n{-#\n  external_resources: {\n    mlir_reproducer: {\n"
            f"      pipeline: {text},\n      disable_threading: true,\n"
            f"      verify_each: {str(verifies).lower()}\n    }}\n  }}\n#-}}\n".encode()
        )


@contextmanager
def kept_on_failure(
    path: str, module: ir.Module, stages: Sequence[pipeline.Stage], verifies: bool
) -> Iterator[None]:
    """Nothing runs after MLIR aborts, so write the reproducer first and undo that on success."""
    files.claim(path, "reproducer")
    file = Path(path)
    if file.exists() and not file.is_file():
        raise Error("a crash reproducer must be an ordinary file", path)
    with reading(path):
        earlier = file.read_bytes() if file.exists() else None
    write(path, module, stages, verifies)
    try:
        yield
    except Error as error:
        first = (error.parts or [error])[0]
        first.notes = [*first.notes, Error(f"reproducer generated at `{path}`", first.where)]
        raise
    if earlier is None:
        file.resolve().unlink()
    else:
        with files.replacing(path, "reproducer") as stream:
            stream.write(earlier)


def pipeline_in(source: bytes) -> tuple[str, bool]:
    """Return a reproducer's pipeline, and whether it verifies after each pass."""
    found = _RESOURCE.search(source)
    if found is None:
        raise Error("--run-reproducer needs text with an 'mlir_reproducer' resource")
    text = _ESCAPE.sub(lambda m: m[2] or bytes.fromhex(m[1].decode()), found["pipeline"])
    return text.decode(errors="replace"), not re.search(rb"verify_each:\s*false", found["settings"])


def without_pipeline(source: bytes) -> bytes:
    """Blank the resource out, or MLIR's parser would warn of it. Offsets stay the same."""
    if b"mlir_reproducer" not in source:
        return source
    whole = rb"external_resources:\s*+\{\s*+" + _RESOURCE.pattern + rb"\s*+\}"
    return re.sub(rb"(?:,\s*+)?" + whole, lambda m: re.sub(rb"[^\n]", b" ", m[0]), source)
