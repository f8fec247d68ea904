"""How well the elementwise and reduction workloads suit each gfx target. Needs no GPU.

    python benchmarks/gfx_quality.py

Scratch memory and occupancy come from the code objects. Uncoalesced accesses and LDS bank conflicts
are counted on the simulator, at full size, for a sample of workgroups: the first, the last, and
some at random.
"""

import math
from typing import Any

import numpy as np
from tables import GFX_TARGETS, is_chosen, new_parser, print_table, save
from workloads import Workload, streaming

import rocfuse
from rocfuse.checking.simulator.counters import Counters
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.runtime.format.manifest import Launch, Manifest
from rocfuse.targets.architectures import architecture

_SAMPLE = 30


def sampled_counters(manifest: Manifest, launch: Launch, workgroups: list[int]) -> Counters:
    """The simulator's counts for some workgroups of a launch, on zeros."""
    buffers = [manifest.buffers[str(name)] for name in launch.args]
    return SimulatedKernel(manifest.kernels[launch.kernel].target_ir).launch(
        launch.grid,
        launch.block,
        [np.zeros(x.type.shape, x.type.dtype.numpy) for x in buffers],  # only touched pages exist
        [position for position, name in enumerate(launch.args) if name in launch.outputs],
        dynamic_lds_bytes=launch.dynamic_lds_bytes,
        count=True,
        workgroups=workgroups,
        scratch=[position for position, name in enumerate(launch.args) if name in launch.scratch],
    )


def _inspect(manifest: Manifest, launch: Launch) -> dict[str, Any]:
    kernel, target = manifest.kernels[launch.kernel], architecture(manifest.arch)
    used, count = kernel.resources, math.prod(launch.grid)
    buffers = [manifest.buffers[str(name)] for name in launch.args]
    sample = np.random.default_rng(0).integers(count, size=_SAMPLE)
    counters = sampled_counters(manifest, launch, [0, count - 1, *sample])
    lds_bytes = used.lds_bytes + launch.dynamic_lds_bytes
    return {
        "config": kernel.perf_config,
        "vgprs": used.vgprs,
        "lds_bytes": lds_bytes,
        "scratch_bytes": used.scratch_bytes,
        "occupancy": target.occupancy(used.vgprs, lds_bytes, math.prod(launch.block)),
        "lds_accesses": counters.lds_accesses,
        "bank_conflict_cycles": counters.bank_conflict_cycles,
        "arguments": {
            buffers[position].name: {
                "role": buffers[position].role,
                "accesses": traffic.accesses,
                "uncoalesced": traffic.uncoalesced_accesses,
            }
            for position, traffic in sorted(counters.arguments.items())
        },
    }


def measure(workload: Workload, arch: str) -> list[dict[str, Any]]:
    """For each launch."""
    manifest = rocfuse.compile(workload.module(), arch=arch).manifest
    return [_inspect(manifest, launch) for launch in manifest.launches]


def _summary(name: str, by_target: dict[str, list[dict[str, Any]]]) -> list[object]:
    """The worst that any target or launch does."""
    launches = [launch for launches in by_target.values() for launch in launches]
    uncoalesced: dict[str, float] = {}
    for launch in launches:
        accesses = sum(argument["accesses"] for argument in launch["arguments"].values())
        for buffer, argument in launch["arguments"].items():
            if share := argument["uncoalesced"] / accesses:
                place = "the workspace" if argument["role"] == "workspace" else buffer
                uncoalesced[place] = max(share, uncoalesced.get(place, 0))
    conflicts = max(x["bank_conflict_cycles"] / max(x["lds_accesses"], 1) for x in launches)
    return [
        name,
        *(
            f"{min(x['occupancy'] for x in launches)}/{architecture(arch).waves_per_simd}"
            for arch, launches in by_target.items()
        ),
        max(launch["scratch_bytes"] for launch in launches),
        "; ".join(f"{share:.1%}, in {place}" for place, share in uncoalesced.items()) or 0,
        f"{conflicts:.2g}",
    ]


def main() -> None:
    options = new_parser(__doc__).parse_args()
    results = {
        workload.name: {arch: measure(workload, arch) for arch in GFX_TARGETS}
        for workload in streaming.WORKLOADS
        if is_chosen(options, workload.name, workload.group)
    }
    save(options, results)
    worst = ("Scratch bytes", "Uncoalesced accesses", "Conflict cycles per LDS access")
    print("Occupancy in waves per SIMD, then the worst figures of the six targets.\n")
    print_table(["Workload", *GFX_TARGETS, *worst], (_summary(*x) for x in results.items()))


if __name__ == "__main__":
    main()
