"""Write a compiled program as C, to run with no Python."""

import argparse

from rocfuse.export.project import export, name_from
from rocfuse.support.files import as_path
from rocfuse.tools.commands.model import add_model_arguments, add_weights_flag, load_or_compile
from rocfuse.tools.display import printable, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_weights_flag(parser)
    parser.add_argument("-o", dest="output", metavar="DIR", required=True, help="where to write")
    parser.add_argument(
        "--name", help="C calls the program NAME_model; by default this is the file's name"
    )


def run(arguments: argparse.Namespace) -> int:
    folder = as_path(arguments.output, "-o")
    name = name_from(arguments.model.stem) if arguments.name is None else arguments.name
    for path in export(load_or_compile(arguments), folder, name):
        print(f"{printable(str(path))}: {size(path.stat().st_size)}")
    return 0
