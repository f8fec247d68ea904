"""Workgroups that hand each other partial sums, and every link that their order needs."""

import numpy as np
import pytest
from support.handoff_kernels import THREADS, by_first, fence, tree_sum_ir

from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.kernel import SimulatedKernel

AMD, NVIDIA = "gfx942", "sm_90"
BARRIER = "\n gpu.barrier \n"
LDS_BARRIER = "\n gpu.barrier memfence [#gpu.address_space<workgroup>] \n"
RELEASE, ACQUIRE = fence("release"), fence("acquire")
ONE_RELEASES = {"release": BARRIER + by_first(RELEASE)}
ONE_ACQUIRES = {"announce": by_first(ACQUIRE) + BARRIER, "acquire": ""}
ATOMIC_DOES_BOTH = {"release": BARRIER, "order": "acq_rel", "acquire": ""}


def tree_sum(chip=AMD, fan=4, levels=1, tiles=1, arrival="forward", **changes):
    x = np.random.default_rng(0).standard_normal((tiles, fan**levels, THREADS), np.float32)
    y, flags = np.zeros((tiles, THREADS), np.float32), np.zeros(x.size // THREADS, np.int32)
    kernel = SimulatedKernel(tree_sum_ir(chip, fan, levels, tiles, **changes))
    args = [x, y, np.zeros_like(x), flags]
    kernel.launch([fan**levels], [THREADS], args, [1], scratch=[2, 3], order=arrival)
    for _ in range(levels):
        x = sum(x[:, i::fan, ::-1] for i in range(fan))
    assert y.tobytes() == x.tobytes()


@pytest.mark.parametrize("arrival", ["forward", "reversed", 1, 2])
@pytest.mark.parametrize(("fan", "levels", "tiles"), [(4, 1, 1), (3, 3, 2), (12, 2, 1)])
def test_the_bits_do_not_depend_on_who_comes_last(fan, levels, tiles, arrival):
    tree_sum(AMD, fan, levels, tiles, arrival)


def test_only_the_barriers_that_a_workgroup_itself_passes_count():
    def release(rounds):
        return f"""{RELEASE} %rounds = arith.addi %bid, %c{rounds} : index
            scf.for %round = %c0 to %rounds step %c1 {{ gpu.barrier }}"""

    tree_sum(tiles=2, arrival=1, release=release(1))
    with pytest.raises(SimulationFault, match=r"\(0, 0, 0\) wrote: that workgroup has no barrier"):
        tree_sum(tiles=2, arrival=1, release=release(0))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        ONE_RELEASES,
        ONE_RELEASES | ONE_ACQUIRES,
        ATOMIC_DOES_BOTH,
        {"release": BARRIER + RELEASE},
        {"release": RELEASE + LDS_BARRIER},
        {"release": fence("acq_rel") + BARRIER, "acquire": "llvm.fence acq_rel"},
    ],
)
def test_the_forms_that_nvidia_allows(changes):
    tree_sum(NVIDIA, 2, 3, 2, 5, **changes)


@pytest.mark.parametrize("arrival", ["forward", "reversed"])
@pytest.mark.parametrize(
    ("chip", "changes", "message"),
    [
        (AMD, {"release": BARRIER}, "no release fence between the access and its atomic"),
        (NVIDIA, {"release": ACQUIRE + BARRIER}, "no release fence between"),
        (AMD, {"release": fence("release", "workgroup") + BARRIER}, "release fence has a scope"),
        (NVIDIA, {"release": fence("release", "block") + BARRIER}, "release fence has a scope"),
        (AMD, {"release": RELEASE}, "no barrier .* between its release fence and its atomic"),
        (AMD, {"release": RELEASE + LDS_BARRIER}, "no barrier that orders global memory"),
        (AMD, {"release": BARRIER + RELEASE}, "no barrier .* between its release fence"),
        (NVIDIA, {"release": by_first(RELEASE) + BARRIER}, "between the access and its release"),
        (AMD, ONE_RELEASES, "no release fence of its own"),
        (AMD, {"acquire": ""}, "no acquire fence after its atomic"),
        (NVIDIA, {"acquire": RELEASE}, "no acquire fence after its atomic"),
        (AMD, {"acquire": fence("acquire", "workgroup")}, "acquire fence has a scope"),
        (AMD, ONE_ACQUIRES, "no acquire fence of its own"),
        (AMD, ATOMIC_DOES_BOTH, "of its own"),
        (NVIDIA, {"acquire": by_first(ACQUIRE)}, "no barrier .* after the other thread's acquire"),
        (AMD, {"announce": LDS_BARRIER}, "no barrier .* between its atomic and this thread's"),
        (AMD, {"release": RELEASE + BARRIER + ACQUIRE, "acquire": ""}, "is not after the atomic"),
        (AMD, {"before_overwrite": ""}, "write of .* read: there is no barrier"),
        (AMD, {"reset": ""}, "flag 0 of argument 3 is left at 2"),
    ],
)
def test_a_missing_link(chip, changes, message, arrival):
    with pytest.raises(SimulationFault, match=message):
        tree_sum(chip, 2, 2, arrival=arrival, **changes)
