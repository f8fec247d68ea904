"""Show what fusion saves: launches, bytes moved and workspace under each planner."""

import argparse

from rocfuse.tools.commands.model import FUSIONS, add_model_arguments, compile_model
from rocfuse.tools.display import bytes_moved, print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, programs=False, fusion=False)


def run(arguments: argparse.Namespace) -> int:
    manifests = {fusion: compile_model(arguments, fusion=fusion).manifest for fusion in FUSIONS}
    print_table(
        ("fusion", ">launches", ">bytes moved", ">workspace"),
        (
            (fusion, len(m.launches), size(bytes_moved(m)), size(m.workspace_bytes))
            for fusion, m in manifests.items()
        ),
    )
    return 0
