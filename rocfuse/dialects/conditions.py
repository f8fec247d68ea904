"""The conditions on several symbols that a run checks before it goes on with a function."""

from collections.abc import Sequence

from rocfuse.dialects.attributes import read_attributes
from rocfuse.dialects.definition import Attribute
from rocfuse.dialects.extent_attributes import write_extents
from rocfuse.mlir import ir

CONDITIONS = "rocfuse.conditions"
"""A function's attribute, which lists expressions that must be at least zero."""
ATTRIBUTES = {CONDITIONS: Attribute("extents", ())}


def conditions_of(function: ir.Operation) -> tuple[int, ...]:
    slacks: tuple[int, ...] = read_attributes(ATTRIBUTES, function.attributes)[CONDITIONS]
    return slacks


def add_conditions(function: ir.Operation, slacks: Sequence[int]) -> None:
    if slacks:
        with function.context:
            both = dict.fromkeys((*conditions_of(function), *slacks))
            function.attributes[CONDITIONS] = write_extents(both)
