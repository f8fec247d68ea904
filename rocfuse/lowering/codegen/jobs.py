"""What is sent to a code generation worker, and what comes back."""

from dataclasses import dataclass

from rocfuse.lowering.lower import Facts
from rocfuse.runtime.format.manifest import Resources


@dataclass(frozen=True)
class Job:
    source: str
    """One kernel function, or one `gpu.module` in the LLVM dialect, in generic form."""
    arch: str
    fast: bool = False
    assembly: bool = False
    """Give an AMD kernel's assembly in place of its code object."""


@dataclass(frozen=True)
class Compiled:
    binary: bytes
    resources: Resources | None = None
    """This is None for assembly text."""
    cubin: bytes = b""
    facts: Facts | None = None
    """This is None if the job was already lowered, and so is `target_ir`."""
    target_ir: str = ""
    follow_up: "Compiled | None" = None

    @property
    def spilled_bytes(self) -> int:
        """The scratch of this kernel or of its follow-up, whichever has more."""
        own = self.resources.scratch_bytes if self.resources else 0
        return max(own, self.follow_up.spilled_bytes if self.follow_up else 0)
