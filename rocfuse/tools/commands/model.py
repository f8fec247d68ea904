"""The arguments that name a model or a Program, and say how to compile the former."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rocfuse.driver.options import Options
from rocfuse.runtime.format import archive
from rocfuse.runtime.gpu.devices import DEFAULT_ARCH
from rocfuse.runtime.program import Program
from rocfuse.support.choices import FUSIONS, NUMERICS, RECURRENCES
from rocfuse.support.errors import Error, reading
from rocfuse.tools.arguments import (
    add_repeated_flag,
    add_shape_flag,
    parse_named,
    parse_pinned_values,
    parse_shapes,
    parse_symbols,
)
from rocfuse.tools.display import progress_bar

_COMPILE_FLAGS = (
    "arch",
    "fusion",
    "numerics",
    "dtype",
    "shape",
    "symbol",
    "value",
    "state",
    "plan",
    "recurrence",
)
"""Each is None or empty unless it was given, so that it can be refused for a Program."""


def add_model_arguments(
    parser: argparse.ArgumentParser, programs: bool = True, fusion: bool = True
) -> None:
    """`programs` says whether a .rocfuse file may stand in for the model."""
    parser.add_argument(
        "model",
        metavar="MODEL|PROGRAM" if programs else "MODEL",
        type=Path,
        help="a .mlir or .onnx file" + (", or a compiled .rocfuse file" if programs else ""),
    )
    group = parser.add_argument_group("compiling a model")
    group.add_argument("--arch", help="the target as rocminfo prints it, such as gfx1151")
    if fusion:
        group.add_argument("--fusion", choices=FUSIONS, help="by default graph, or what tune chose")
        group.add_argument("--plan", metavar="FILE", help="replay a plan from explain --save-plan")
    group.add_argument("--numerics", choices=NUMERICS, help="by default exact")
    group.add_argument("--dtype", choices=("f16", "bf16"), help="the float type to compute in")
    group.add_argument(
        "--recurrence",
        choices=RECURRENCES,
        help="run each LSTM, GRU and RNN as one launch, or one for each step; by default auto",
    )
    add_shape_flag(group)
    add_repeated_flag(group, "--state", "OUTPUT=INPUT", "keep an output as the next run's input")
    group.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")


def add_weights_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", metavar="FILE", help="a .safetensors or .npz file with a PROGRAM's weights"
    )


def load_or_compile(
    arguments: argparse.Namespace,
    default_arch: Callable[[], str] | None = None,
) -> Program:
    """A model needs `--arch`, unless there is a `default_arch` to ask."""
    weights = getattr(arguments, "weights", None)
    if not is_program(arguments.model):
        if weights is not None:
            raise Error("--weights is for a compiled program; a model brings its own weights")
        if arguments.arch is None and default_arch is not None:
            return compile_model(arguments, arch=default_arch())
        return compile_model(arguments)
    refuse_compile_flags(arguments, "a program that is already compiled")
    return _load(arguments.model, weights, needs_weights="weights" in arguments)


def refuse_compile_flags(arguments: argparse.Namespace, what_it_is: str) -> None:
    for flag in _COMPILE_FLAGS:
        if getattr(arguments, flag, None) not in (None, []):
            raise Error(f"--{flag} is for a model, and this is {what_it_is}", str(arguments.model))


def _load(path: Path, weights: str | None, needs_weights: bool) -> Program:
    contents = archive.read(path, with_parameters=weights is None)
    manifest = contents.manifest
    parameters = contents.parameters if weights is None else weights
    if weights is not None and not manifest.parameters:
        raise Error("the program has no named weights for --weights to replace", str(path))
    if needs_weights and manifest.parameters and parameters is None:
        raise Error("the program was saved without its weights: give --weights FILE", str(path))
    return Program(manifest, parameters, contents.literals)


def compile_model(arguments: argparse.Namespace, **overrides: str) -> Program:
    """`overrides` are keywords of `rocfuse.compile` that take the place of flags."""
    if is_program(arguments.model):
        raise Error("this is a compiled program; give a .mlir or .onnx model", str(arguments.model))
    from rocfuse.driver.compiler import compile_with

    checked = Options.of(**compile_options(arguments, **overrides))
    with progress_bar() as progress:
        return compile_with(arguments.model, checked, not arguments.no_cache, progress)


def compile_options(arguments: argparse.Namespace, **overrides: str) -> dict[str, Any]:
    flags = {flag: getattr(arguments, flag, None) for flag in _COMPILE_FLAGS}
    options: dict[str, Any] = {k: v for k, v in (flags | overrides).items() if v is not None}
    options["shapes"] = parse_shapes(options.pop("shape")) or None
    options["symbols"] = parse_symbols(options.pop("symbol"))
    options["values"] = parse_pinned_values(options.pop("value"))
    wanted = "an output and an input, such as present.0.key=past.0.key"
    options["state"] = parse_named("--state", options["state"], ".+", wanted)
    if "arch" not in options:
        raise Error(f"give the target with --arch, such as --arch {DEFAULT_ARCH}")
    return options


def is_program(path: Path) -> bool:
    """Decide by the file's name, or else by the mark that starts every zip file."""
    if path.suffix == ".rocfuse":
        return True
    with reading(path):
        if path.is_fifo() or path.is_char_device():
            return False  # what is read from a pipe is gone
        with path.open("rb") as stream:
            return stream.read(4) == b"PK\3\4"
