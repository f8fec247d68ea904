"""What the build step hands to the measure step."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from rocfuse.runtime.format.manifest import KernelKind, Manifest
from rocfuse.runtime.shapes.resolving import LaunchList, Resolver
from rocfuse.storage.records import Status, TunedKernel
from rocfuse.tuning.listing import Listing

SPACES = {"quick": 8, "full": 32, "exhaustive": None}
"""The most configs that each tries for a kernel, with its default."""
_QUICK_FOR_OTHER_SHAPES = 4


@dataclass(frozen=True)
class Sample:
    """A kernel at one set of shapes."""

    values: Mapping[str, int]
    """The values of the kernel's symbols."""
    listing: Listing
    input_scale: float
    """Keeps long sums near 1, where no activation hides their errors."""


@dataclass(frozen=True)
class Subject:
    """A kernel that is being tuned."""

    name: str
    kind: KernelKind
    launches: int
    """How often it is launched at the Program's typical shapes."""
    kernel: TunedKernel
    default: str
    samples: tuple[Sample, ...]
    """A candidate must be right on all, and is timed on the last."""
    is_large: bool
    """Whether runs pick it only for large tensors, and larger than typical."""

    @property
    def timed(self) -> Sample:
        return self.samples[-1]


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
    """The candidates in the order to try them, with the default first."""

    def abandon(self) -> None:
        while self.pending:
            self.pending.pop().cancel()


def quota(space: str, subject: Subject) -> int | None:
    if space == "quick" and (subject.kind == "elementwise" or subject.is_large):
        return 0
    return _QUICK_FOR_OTHER_SHAPES if space == "quick" and not subject.launches else SPACES[space]


def plan_at(manifest: Manifest, values: Mapping[str, int]) -> LaunchList:
    """This avoids a Planner, since a lone kernel's inputs need not give its symbols' values."""
    if (template := manifest.template) is None:
        return LaunchList.of(manifest)
    return Resolver(manifest, template).at(values)
