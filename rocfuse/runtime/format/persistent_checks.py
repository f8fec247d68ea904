"""Checks that a persistent kernel is given only launches that it was made for."""

from rocfuse.runtime.format.manifest import MAX_BLOCK_THREADS, Launch, Manifest, Persistent, Phase
from rocfuse.runtime.format.tasks import MOST_ARGUMENTS
from rocfuse.runtime.format.template import LaunchForm
from rocfuse.support.errors import Error


def check_persistent(persistent: Persistent, manifest: Manifest) -> None:
    """An Error's message is a clause."""
    kernel = manifest.kernels.get(persistent.kernel)
    if kernel is None or kernel.kind != "persistent":
        raise Error(f"is {persistent.kernel!r}, and it has no such kernel")
    if not (
        0 < persistent.block <= MAX_BLOCK_THREADS and 0 <= persistent.dynamic_lds_bytes < 2**31
    ):
        raise Error("has a block or an LDS size out of range")
    for name in persistent.passed:
        if name not in manifest.buffers:
            raise Error(f"is passed the unknown buffer {name!r}")
    for name, phase in persistent.phases.items():
        if name not in manifest.kernels or (declared := manifest.kernels[name].declaration) is None:
            raise Error(f"has the unknown phase {name!r}")
        if declared.block is None or declared.block > persistent.block:
            raise Error(f"has too few threads for its phase {name!r}")
        if not _fits(phase, len(declared.sizes), declared.grid):
            raise Error(f"describes arguments or tiles that its phase {name!r} does not have")
    counts = [(x.kernel, len(x.args)) for x in manifest.launches]
    counts += ((x.kernel, x.argument_count) for x in manifest.forms())
    most = max((count for name, count in counts if name in persistent.phases), default=0)
    if not most <= persistent.arguments <= MOST_ARGUMENTS:
        raise Error(f"has room for {persistent.arguments} arguments, and its phases take {most}")
    launches: list[Launch | LaunchForm] = [*manifest.launches, *manifest.forms()]
    for launch in launches:
        if launch.kernel == persistent.kernel:
            raise Error("is launched as an ordinary kernel")
        if launch.cooperative and launch.kernel in persistent.phases:
            raise Error(f"has the cooperative phase {launch.kernel!r}")


def _fits(phase: Phase, buffers: int, tiles: int | None) -> bool:
    positions = (*phase.settled, *(x.argument for x in phase.footprints))
    edges = [own for x in phase.footprints for own in (x.starts, x.ends)]
    are_edges = all(len(own) == tiles and all(0 <= n < 2**63 for n in own) for own in edges)
    return are_edges and all(0 <= n < buffers for n in positions)
