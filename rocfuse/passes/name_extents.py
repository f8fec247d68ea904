"""Replaces unnamed dynamic extents by expressions over symbols."""

from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.frontends.open_extents.naming import has_unnamed_extents
from rocfuse.frontends.sources import Rows, name_open_extents
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.support.errors import Error


@dataclass(frozen=True, kw_only=True)
class NameExtents(Pass):
    """Make each ? extent an expression over symbols, in the functions where all can be."""

    name = "name-extents"

    functions: tuple[str, ...] = ()
    strict: bool = False
    """Fail, rather than warn, if a function is left as it is."""
    read_back: bool = False
    """Name the extents that come from data too, which only rocfuse's own host program can run."""

    def rewrite(self, module: ir.Operation) -> Leftovers:
        left: list[Error] = []
        for function in dispatch.chosen_functions(module, self.functions):
            try:
                name_in(function, module, {}, self.read_back)
            except Error as error:
                if self.strict:
                    raise
                left.append(error)
        return left


def name_in(
    function: ir.Operation, module: ir.Operation, rows: Rows, read_back: bool = False
) -> None:
    """Name the function's `?` extents, or raise Error if it has to stay as it is."""
    if has_unnamed_extents(function):
        _require_free_signature(function, module)
        name_open_extents(function, rows, {}, {}, may_read_back=read_back)


def _require_free_signature(function: ir.Operation, module: ir.Operation) -> None:
    if len(function.regions[0].blocks) != 1:
        raise mlir.error_at(function.location, "the function has more than one block")
    reference = ir.FlatSymbolRefAttr.get(dispatch.symbol(function))
    for op in mlir.ops_within(module):
        if any(op.attributes[number].attr == reference for number in range(len(op.attributes))):
            raise mlir.error_at(op.location, f"{reference} is called, so its types cannot change")
