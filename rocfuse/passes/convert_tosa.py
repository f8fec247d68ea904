"""Writes TOSA ops as `hip` ops."""

from dataclasses import dataclass

from rocfuse.dialects import dispatch
from rocfuse.frontends.sources import has_tosa, require_none
from rocfuse.mlir import ir
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.passes.legalize_kernels import legalize
from rocfuse.passes.name_extents import NameExtents
from rocfuse.support.errors import Error


@dataclass(frozen=True, kw_only=True)
class ConvertTosa(Pass):
    """Replace TOSA ops by hip ops, and leave those that cannot be."""

    name = "convert-tosa"
    enters_kernels = True

    functions: tuple[str, ...] = ()
    simplify: bool = True
    """Also run `--simplify` on the converted functions, to recover their norms and layouts."""
    strict: bool = False
    """Fail, rather than warn, if any op is left."""

    def rewrite(self, module: ir.Operation) -> Leftovers:
        return [*self._convert_functions(module), *self._convert_kernels(module)]

    def _convert_kernels(self, module: ir.Operation) -> Leftovers:
        left: list[Error] = []
        for kernel in filter(has_tosa, dispatch.kernels_in(module)):
            if self.functions and dispatch.symbol(kernel) not in self.functions:
                continue
            try:
                left += legalize(kernel)
            except Error as error:
                if self.strict:
                    raise
                left += error.parts or [error]
        return left

    def _convert_functions(self, module: ir.Operation) -> Leftovers:
        functions = list(filter(has_tosa, dispatch.chosen_functions(module, self.functions)))
        if not functions:
            return []
        # `--fuse` begins here, and most of its inputs need neither of these.
        from rocfuse.frontends.tosa import conversion
        from rocfuse.passes.simplify import Simplify

        names = tuple(map(dispatch.symbol, functions))
        NameExtents(functions=names, strict=self.strict).rewrite(module)
        left = [error for function in functions for error in conversion.convert(function)]
        if self.strict:
            require_none(left)
        if self.simplify:
            Simplify(functions=names).rewrite(module)
        return left
