"""What every pass is: a frozen dataclass whose fields are its command-line options."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from rocfuse import mlir
from rocfuse.dialects import verifier
from rocfuse.mlir import ir
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.support.errors import Error

DEFAULT_ARCH = "gfx1151"
"""What hip-ep assumes when it is told nothing."""


@dataclass(frozen=True)
class Pass(ABC):
    """The first line of a subclass's docstring is its help text."""

    name: ClassVar[str]
    """The `rocfuse-opt` flag, without its dashes."""
    is_flag: ClassVar[bool] = True
    """This is false if the pass's options cannot be written on a command line."""
    enters_kernels: ClassVar[bool] = False
    """Whether its `functions` may name kernels."""

    def run(self, module: ir.Module | ir.Operation) -> None:
        """Rewrite a verified `module` in place, raising `rocfuse.Error` on bad input.

        A warning names the work that the pass is for and had to leave.
        """
        operation = module.operation
        with operation.context, operation.location:
            left = self.rewrite(operation) or ()
            names = getattr(self, "functions", ())
            missing = leftovers.passed_over(operation, names, self.enters_kernels)
        leftovers.warn(self.name, [*missing, *left])

    @property
    def __name__(self) -> str:
        """What `PassManager.add` calls the pass."""
        return f"rocfuse-{self.name}"

    def __call__(self, module: ir.Operation, handle: Any) -> None:
        """The form that `PassManager.add` takes. An Error becomes a diagnostic."""
        try:
            self._require_usable(module.operation)
            self.run(module)
        except Error as error:
            mlir.location_of(error, module).emit_error(error.message)
            handle.signal_pass_failure()

    def _require_usable(self, module: ir.Operation) -> None:
        title = f"'{self.__name__}'"
        if module.name != "builtin.module":
            raise Error(f"{title} runs on a module, not on '{module.name}'")
        # MLIR aborts if this is set while passes run, so the host has to do it.
        if not module.context.allow_unregistered_dialects:
            raise Error(f"{title} needs context.allow_unregistered_dialects = True")
        verifier.verify_ours(mlir.ops_within(module))

    @abstractmethod
    def rewrite(self, module: ir.Operation) -> Leftovers | None:
        """Run inside the module's context and location, and return the work left undone."""
