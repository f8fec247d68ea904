"""What every pass is: a frozen dataclass whose fields are its command-line options."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from rocfuse import mlir
from rocfuse.errors import Error
from rocfuse.mlir import ir

DEFAULT_ARCH = "gfx1151"
"""What hip-ep assumes when it is told nothing."""


@dataclass(frozen=True)
class Pass(ABC):
    """The first line of a subclass's docstring is its help text."""

    name: ClassVar[str]
    """The `rocfuse-opt` flag, without its dashes."""

    def run(self, module: ir.Module | ir.Operation) -> None:
        """Rewrite `module` in place, raising `rocfuse.Error` on bad input."""
        operation = module.operation
        with operation.context, operation.location:
            self.rewrite(operation)

    def __call__(self, module: ir.Operation, handle: Any) -> None:
        """The form that `PassManager.add` takes."""
        try:
            self.run(module)
        except Error as error:
            mlir.location_of(error, module).emit_error(error.message)
            handle.signal_pass_failure()

    @abstractmethod
    def rewrite(self, module: ir.Operation) -> None:
        """Called with the module's context and location entered."""
