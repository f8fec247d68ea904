"""`rocfuse`: compile, run and check models."""

import importlib
import sys
from collections.abc import Sequence

from rocfuse.support import files
from rocfuse.support.version import VERSION
from rocfuse.tools.entry import exit_status

COMMANDS = (
    "compile",
    "run",
    "generate",
    "check",
    "explain",
    "compare",
    "tune",
    "db",
    "selftest",
    "export",
    "doctor",
)
"""Modules of `rocfuse.tools.commands`. The first line of a docstring is the command's summary."""


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("rocfuse", lambda: _run(sys.argv[1:] if argv is None else argv))


@files.guarding()
def _run(argv: Sequence[str]) -> int:
    from rocfuse.tools.arguments import Parser

    parser = Parser(
        prog="rocfuse", description="A fusion compiler for AMD GPUs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"rocfuse {VERSION}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    # Importing only the command that is asked for lets each import all that it needs.
    names = [name for name in argv[:1] if name in COMMANDS] or COMMANDS
    commands = {name: importlib.import_module(f"rocfuse.tools.commands.{name}") for name in names}
    for name, command in commands.items():
        text = command.__doc__ or ""
        summary = text.partition("\n")[0]
        command.add_arguments(
            choices.add_parser(name, help=summary, description=text, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.error(f"give a command: {', '.join(COMMANDS)}; --help describes them")
    status: int = commands[arguments.command].run(arguments)
    return status
