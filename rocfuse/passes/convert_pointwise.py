"""Makes a host's own pointwise ops fusible."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.frontends import host_ops
from rocfuse.frontends.host_ops import Pointwise
from rocfuse.frontends.open_extents.facts import is_unnamed
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.passes.name_extents import name_in
from rocfuse.support.errors import Error


@dataclass(frozen=True)
class ConvertPointwise(Pass):
    """Replace each op that has one of the rows by a rocfuse.formula."""

    name = "convert-pointwise"
    is_flag = False

    ops: Sequence[Pointwise]
    functions: tuple[str, ...] = field(default=(), kw_only=True)
    name_extents: bool = field(default=True, kw_only=True)
    """Whether a function in which such an op has a ? extent first gets symbols, if it can."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", tuple(host_ops.rows_by_name(self.ops).values()))

    def rewrite(self, module: ir.Operation) -> Leftovers:
        rows = host_ops.rows_by_name(self.ops)
        left: list[Error] = []
        for function in dispatch.chosen_functions(module, self.functions):
            ops = mlir.own_ops(function)
            values = (x for op in ops if op.name in rows for x in (*op.operands, *op.results))
            if self.name_extents and any(is_unnamed(x.type) for x in values):
                with suppress(Error):  # the open ops are then left
                    name_in(function, module, rows)
            left += host_ops.convert(function, rows)
        return left
