"""Makes a host's own pointwise ops fusible."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from rocfuse.dialects import dispatch
from rocfuse.frontends import host_ops
from rocfuse.frontends.host_ops import Pointwise
from rocfuse.mlir import ir
from rocfuse.passes.base import Pass


@dataclass(frozen=True)
class ConvertPointwise(Pass):
    """Replace each op that has one of the rows by a rocfuse.formula."""

    name: ClassVar[str] = "convert-pointwise"
    is_flag: ClassVar[bool] = False

    ops: Sequence[Pointwise]
    functions: tuple[str, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", tuple(host_ops.rows_by_name(self.ops).values()))

    def rewrite(self, module: ir.Operation) -> None:
        for function in dispatch.chosen_functions(module, self.functions):
            host_ops.convert(function, host_ops.rows_by_name(self.ops))
