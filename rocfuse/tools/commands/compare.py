"""Show what fusion saves: launches, bytes moved and workspace under each planner."""

import argparse

from rocfuse.support.choices import PLANNERS
from rocfuse.tools.commands.model import add_model_arguments, compile_model
from rocfuse.tools.commands.tensors import add_at_flag, parse_values
from rocfuse.tools.display import bytes_moved, print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, programs=False, fusion=False)
    add_at_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    values = parse_values(arguments.at)
    manifests = {
        fusion: compile_model(arguments, fusion=fusion).planner.at(values).manifest
        for fusion in reversed(PLANNERS)
    }
    print_table(
        ("fusion", ">launches", ">bytes moved", ">workspace"),
        (
            (fusion, len(m.launches), size(bytes_moved(m)), size(m.workspace_bytes))
            for fusion, m in manifests.items()
        ),
    )
    return 0
