"""One run of `rocfuse-opt`: each chunk of the input is read, transformed and printed."""

import argparse
import io
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rocfuse import mlir
from rocfuse.dialects import constants, verifier
from rocfuse.dialects.syntax import printer, reader
from rocfuse.driver.options import ranges_of, values_of
from rocfuse.frontends.model import open_model
from rocfuse.mlir import ir
from rocfuse.storage import model_files
from rocfuse.support import files
from rocfuse.support.errors import Error, reading
from rocfuse.support.version import VERSION
from rocfuse.tools import arguments, expectations, opt_flags
from rocfuse.tools.opt_flags import TOOL
from rocfuse.tools.pipeline import Stage

_MARKER = b"// -----"
_SPLIT = re.compile(rb"^[ \t]*" + _MARKER + rb"[ \t\r]*$", re.MULTILINE)
_LONGEST_EXCERPT = 400


@files.guarding()
def run(argv: Sequence[str]) -> int:
    """Return the exit status. Raise Error for a bad command line or an unusable file."""
    flags, stages = opt_flags.parse(argv)
    if flags.help or flags.version:
        _write("-", (opt_flags.help_text() if flags.help else f"{TOOL} {VERSION}\n").encode())
        return 0
    job = _Job(flags, stages)
    outputs = [job.outcome(chunk) for chunk in job.chunks()]
    # Like mlir-opt, show the chunks that worked; but a file is replaced only if all did.
    if not job.failed or (flags.output == "-" and any(outputs)):
        _write(flags.output, (_MARKER + b"\n").join(outputs))
    if flags.mlir_timing:
        _report_times(job.seconds)
    return int(job.failed)


class _Job:
    def __init__(self, flags: argparse.Namespace, stages: list[Stage]) -> None:
        self.flags = flags
        self.stages = stages
        self.filename = "<stdin>" if flags.input == "-" else _printable(flags.input)
        self.is_onnx = flags.input.lower().endswith(".onnx")
        self.shapes = arguments.parse_shapes(flags.shape)
        self.ranges = ranges_of(arguments.parse_symbols(flags.symbol))
        self.values = values_of(arguments.parse_pinned_values(flags.value))
        for flag in ("shape", "symbol", "value"):
            if getattr(flags, flag) and not self.is_onnx:
                raise Error(f"--{flag} applies only to an .onnx input")
        if flags.emit_bytecode and flags.split_input_file:
            raise Error("--emit-bytecode writes one module, so it excludes --split-input-file")
        self.failed = False
        self.seconds: dict[str, float] = defaultdict(float)

    def chunks(self) -> Iterator[bytes]:
        """Blank lines stand in for earlier chunks, so that line numbers are the file's."""
        if self.is_onnx:
            yield b""
            return
        source = _read(self.flags.input)
        if not self.flags.split_input_file or source.startswith(model_files.BYTECODE_MAGIC):
            yield source
            return
        lines = 0
        for chunk in _SPLIT.split(source):
            yield b"\n" * lines + chunk
            lines += chunk.count(b"\n")

    def outcome(self, source: bytes) -> bytes:
        """Return one chunk's output. An error is reported, and adds nothing to the output."""
        output, error = b"", None
        try:
            output = self._process(source)
        except Error as raised:
            error = raised
        if self.flags.verify_diagnostics:
            try:
                expectations.check(source.decode(errors="replace"), self.filename, error)
                error = None
            except Error as raised:
                error = raised
        if error is not None:
            self.failed = True
            print(error.diagnostic(self.filename), file=sys.stderr)
            sys.stderr.write(_excerpt(source, self.filename, error))
        return output

    def _process(self, source: bytes) -> bytes:
        with self._timed("Parser"):
            module = self._load(source, mlir.new_context())
        if self.flags.output != "-":
            files.claim(self.flags.output, "module")
        for stage in self.stages:
            if self.flags.mlir_print_ir_before_all:
                self._dump(f"Before {stage.name}", module)
            with self._timed(stage.name), mlir.located(module.operation.location):
                stage.run(module)
            if self.flags.mlir_print_ir_after_all:
                self._dump(f"After {stage.name}", module)
            with self._timed("Verifier"), mlir.located(module.operation.location):
                verifier.verify(module)
        with self._timed("Output"):
            if not self.flags.emit_bytecode:
                return (self._text(module).rstrip("\n") + "\n\n").encode()
            stream = io.BytesIO()
            module.operation.write_bytecode(stream)
            return stream.getvalue()

    def _load(self, source: bytes, context: ir.Context) -> ir.Module:
        if not self.is_onnx:
            module = reader.parse(source, self.filename, context)
            for name in constants.files_named_in(module.operation):
                files.protect(Path(self.flags.input).parent / name, "weights")
            return module
        from rocfuse.frontends.onnx import importer  # slow to import

        model = open_model(Path(self.flags.input))
        return importer.import_model(model, context, self.shapes, self.ranges, self.values)

    def _text(self, module: ir.Module) -> str:
        return printer.print_module(
            module,
            generic=self.flags.mlir_print_op_generic,
            debug_info=self.flags.mlir_print_debuginfo,
            large_elements_limit=self.flags.mlir_elide_elementsattrs_if_larger,
            large_resource_limit=self.flags.mlir_elide_resource_strings_if_larger,
        )

    def _dump(self, when: str, module: ir.Module) -> None:
        print(f"// -----// IR Dump {when} //----- //\n{self._text(module)}", file=sys.stderr)

    @contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[step] += time.perf_counter() - start


def _printable(path: str) -> str:
    return path.encode(errors="replace").decode()


def _read(path: str) -> bytes:
    """The module may be rewritten in place, as with mlir-opt."""
    files.protect("/dev/stdin" if path == "-" else path, "module")
    with reading(path):
        if path == "-":
            return model_files.read_mlir(sys.stdin.buffer)
        with Path(path).open("rb") as stream:
            return model_files.read_mlir(stream)


def _write(path: str, data: bytes) -> None:
    if path != "-":
        with files.replacing(path, "module") as stream:
            stream.write(data)
        return
    try:
        remaining = memoryview(data)
        while remaining:  # an unbuffered stream may take only a part
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as problem:
        raise Error(f"cannot write the output: {problem.strerror}") from None


def _excerpt(source: bytes, filename: str, error: Error) -> str:
    """Quote the line of an error with a caret under its column, if that can be shown."""
    at = re.fullmatch(rf"{re.escape(filename)}:([1-9]\d*):([1-9]\d*)", error.where or "")
    lines = source.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    if at is None or int(at[1]) > len(lines) or source.startswith(model_files.BYTECODE_MAGIC):
        return ""
    raw = lines[int(at[1]) - 1].rstrip(b"\r")
    line, before = (text.decode(errors="replace") for text in (raw, raw[: int(at[2]) - 1]))
    if not line or len(line) > _LONGEST_EXCERPT or not line.replace("\t", " ").isprintable():
        return ""
    return line + "\n" + re.sub(r"[^\t]", " ", before) + "^\n"


def _report_times(seconds: dict[str, float]) -> None:
    total = sum(seconds.values())
    rule = f"==={'-' * 73}==="
    lines = [rule, "... Execution time report ...".center(79).rstrip(), rule]
    lines += [
        f"  Total Execution Time: {total:.4f} seconds",
        "",
        "  ----Wall Time----  ----Name----",
    ]
    for name, taken in (*seconds.items(), ("Total", total)):
        lines.append(f"  {taken:8.4f} ({100 * taken / total:5.1f}%)  {name}")
    print("\n".join(lines), file=sys.stderr)
