"""Compile a model to a .rocfuse file."""

import argparse
from pathlib import Path

from rocfuse.tools.commands.model import add_model_arguments, compile_model
from rocfuse.tools.display import bytes_moved, counted, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, programs=False)
    parser.add_argument(
        "-o", dest="output", metavar="OUT", help="by default the model's name, with .rocfuse"
    )
    parser.add_argument(
        "--no-weights", action="store_true", help="leave the weights to be given when it runs"
    )


def run(arguments: argparse.Namespace) -> int:
    output = Path(arguments.output or f"{arguments.model.stem}.rocfuse")
    program = compile_model(arguments)
    program.save(output, weights=not arguments.no_weights)
    manifest = program.manifest
    print(
        f"{output}: {counted(len(manifest.launches), 'launch')} of "
        f"{counted(len(manifest.kernels), 'kernel')} for {manifest.arch}, "
        f"{size(bytes_moved(manifest))} moved, {size(manifest.workspace_bytes)} of workspace"
    )
    return 0
