"""What the build step hands to the measure step."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from rocfuse.errors import Error
from rocfuse.runtime.manifest import KernelKind, Manifest
from rocfuse.storage.records import Status, TunedKernel
from rocfuse.tuning.listing import Listing

SPACES = {"quick": 8, "full": 32, "exhaustive": None}
"""The most configs that each tries for a kernel, with its default."""


@dataclass(frozen=True)
class Subject:
    """A kernel that is being tuned."""

    name: str
    kind: KernelKind
    launches: int
    kernel: TunedKernel
    default: str
    listing: Listing
    input_scale: float
    """Keeps long sums near 1, where no activation hides their errors."""


@dataclass(frozen=True)
class Candidate:
    config: str
    modelled_seconds: float
    status: Status
    """`passed` for one that was built, and is to be tried."""
    detail: str
    manifests: tuple[Manifest, ...]
    """The one that launches it, if it was built."""


@dataclass(frozen=True)
class Search:
    subject: Subject
    pending: deque[Future[Candidate]]
    """In the order to try them, which has the default first."""

    def abandon(self) -> None:
        while self.pending:
            self.pending.pop().cancel()


def require_space(space: object) -> None:
    if not isinstance(space, str) or space not in SPACES:
        raise Error(f"unknown space '{space}'; known: {', '.join(SPACES)}")


def quota(space: str, kind: KernelKind) -> int | None:
    return 0 if (space, kind) == ("quick", "elementwise") else SPACES[space]
