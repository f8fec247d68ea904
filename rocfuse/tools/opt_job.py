"""One run of `rocfuse-opt`: each chunk of the input is read, transformed and printed."""

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.syntax import printer, reader
from rocfuse.driver.options import ranges_of, values_of
from rocfuse.frontends.model import open_model
from rocfuse.mlir import ir
from rocfuse.passes.infra.leftovers import WorkLeft
from rocfuse.storage import model_files
from rocfuse.support import files
from rocfuse.support.errors import Error, reading
from rocfuse.support.version import VERSION
from rocfuse.tools import arguments, expectations, opt_flags, pipeline, reproducers, round_trip
from rocfuse.tools.instrumentation import Instruments, dump_pipeline, printing_options
from rocfuse.tools.opt_flags import TOOL
from rocfuse.tools.pipeline import Stage

_MARKER = b"// -----"
_SPLIT = re.compile(rb"^[ \t]*" + _MARKER + rb"[ \t\r]*$", re.MULTILINE)
_LONGEST_EXCERPT = 400
_WHOLE_OP = "see current operation"
"""MLIR adds this note to most errors, and it can be as long as the module."""

_Write = Callable[[bytes], object]


@files.guarding()
def run(argv: Sequence[str]) -> int:
    """Return the exit status. Raise Error for a bad command line or an unusable file."""
    flags, stages = opt_flags.parse(argv)
    if flags.help or flags.version:
        with _output("-") as write:
            write((opt_flags.help_text() if flags.help else f"{TOOL} {VERSION}\n").encode())
        return 0
    job = _Job(flags, stages)
    if flags.split_input_file:
        _run_chunks(job)
    elif (module := job.outcome(next(job.chunks()))) and (flags.output == "-" or not job.failed):
        with _output(flags.output) as write:
            job.print(module, write)
    elif not job.failed:
        with _output(flags.output):
            pass  # the errors were expected
    if flags.mlir_timing:
        job.instruments.report_times()
    return int(job.failed)


def _run_chunks(job: "_Job") -> None:
    outputs = []
    for chunk in job.chunks():
        outputs.append(text := bytearray())
        if module := job.outcome(chunk):
            job.print(module, text.extend)
    # Like mlir-opt, show the chunks that worked; but a file is replaced only if all did.
    if not job.failed or (job.flags.output == "-" and any(outputs)):
        with _output(job.flags.output) as write:
            write((_MARKER + b"\n").join(outputs))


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
        self.instruments = Instruments(flags)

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

    def outcome(self, source: bytes) -> ir.Module | None:
        """Return one chunk's result. Its errors are reported, and it then has none."""
        module, errors = None, list[Error]()
        is_checked = self.flags.verify_diagnostics
        with warnings.catch_warnings(record=True) if is_checked else nullcontext() as said:
            try:
                module = self._process(source)
            except Error as error:
                errors += error.parts or [error]
        if is_checked:
            errors = self._unexpected(source, errors, [x.message for x in said or ()])
        self.failed |= bool(errors)
        for each in errors:
            print(each.diagnostic(self.filename), file=sys.stderr)
            sys.stderr.write(_excerpt(source, self.filename, each))
            for note in filter(lambda x: not x.message.startswith(_WHOLE_OP), each.notes):
                print(f"{note.where or self.filename}: note: {note.message}", file=sys.stderr)
        return module

    def _unexpected(
        self, source: bytes, errors: list[Error], said: list[Warning | str]
    ) -> list[Error]:
        try:
            expected = expectations.Expectations(source.decode(errors="replace"), self.filename)
        except Error as error:
            return [error]
        for warning in said:
            left = warning.left if isinstance(warning, WorkLeft) else [Error(str(warning))]
            if [x for x in left if not expected.meet("warning", x)]:
                warnings.warn(warning, stacklevel=1)
        return expected.complaints(errors)

    def _process(self, source: bytes) -> ir.Module:
        flags, stages = self.flags, self.stages
        if flags.run_reproducer:
            text, flags.verify_each = reproducers.pipeline_in(source)
            stages = pipeline.from_pipeline(text, flags.arch)
        with self.instruments.timed("Parser"):
            module = self._load(reproducers.without_pipeline(source), mlir.new_context())
        if flags.output != "-":
            files.claim(flags.output, "module")
        if flags.verify_roundtrip:
            with mlir.located(module.operation.location):
                round_trip.verify(module)
        if flags.dump_pass_pipeline:
            dump_pipeline(stages)
        if flags.mlir_generate_reproducer:
            reproducers.write(flags.mlir_generate_reproducer, module, stages, flags.verify_each)
        is_local = flags.mlir_pass_pipeline_local_reproducer
        try:
            for part in [[stage] for stage in stages] if is_local else [stages]:
                with self._reproducible(module, part):
                    for stage in part:
                        self.instruments.run(stage, module)
        finally:
            if flags.mlir_pass_statistics:
                self.instruments.report_statistics()
        return module

    def _reproducible(self, module: ir.Module, stages: list[Stage]) -> AbstractContextManager[None]:
        if not (path := self.flags.mlir_pass_pipeline_crash_reproducer):
            return nullcontext()
        return reproducers.kept_on_failure(path, module, stages, self.flags.verify_each)

    def print(self, module: ir.Module, write: _Write) -> None:
        """The weights go straight from the module to the output, which keeps the memory low."""
        with self.instruments.timed("Output"):
            if self.flags.emit_bytecode:
                printer.write_bytecode(module, write)
            else:
                printer.write_module(module, write, **printing_options(self.flags))
                write(b"\n")

    def _load(self, source: bytes, context: ir.Context) -> ir.Module:
        if not self.is_onnx:
            module = reader.parse(source, self.filename, context)
            for name in constants.files_named_in(module.operation):
                files.protect(Path(self.flags.input).parent / name, "weights")
            return module
        from rocfuse.frontends.onnx import importer  # slow to import

        model = open_model(Path(self.flags.input))
        return importer.import_model(model, context, self.shapes, self.ranges, self.values)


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


@contextmanager
def _output(path: str) -> Iterator[_Write]:
    if path != "-":
        with files.replacing(path, "module") as stream:
            yield stream.write
        return
    try:
        yield _write_to_stdout
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as problem:
        raise Error(f"cannot write the output: {problem.strerror}") from None


def _write_to_stdout(data: bytes) -> None:
    remaining = memoryview(data)
    while remaining:  # an unbuffered stream may take only a part
        remaining = remaining[sys.stdout.buffer.write(remaining) :]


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
