"""Launches whose workgroups wait for each other, on a fake GPU."""

from dataclasses import replace

import pytest
from support import programs
from support.programs import assert_scaled, random

import rocfuse


def cooperating():
    """The middle one of three launches is cooperative."""
    manifest = programs.scaling_manifest()
    first, middle, last = manifest.launches
    middle = replace(middle, cooperative=True, grid=(8, 1, 1))
    manifest = replace(manifest, launches=(first, middle, last))
    return rocfuse.Program(manifest, programs.weights(), programs.LITERALS)


@pytest.mark.parametrize(("in_graphs", "graphs", "launches"), [(True, 1, 3), (False, 2, 3 + 2)])
def test_replays_keep_the_launch_cooperative(gpu, in_graphs, graphs, launches):
    gpu.has_cooperative_graphs = in_graphs
    with cooperating() as program:
        for seed in range(3):
            assert_scaled(random(seed), program.run([random(seed)]))
    assert (gpu.calls["create_graph"], gpu.calls["launch"]) == (graphs, launches)
    assert gpu.live["graph"] == 0


def test_a_gpu_too_small_is_refused_before_anything_runs(gpu):
    gpu.most_resident = 7
    with pytest.raises(rocfuse.Error, match=r"needs 8 workgroups .* can hold 7 .*per-step"):
        cooperating().run([random(0)])
    assert gpu.calls["launch"] == gpu.live["module"] == len(gpu.allocations) == 0


def test_the_flag_is_saved(tmp_path):
    cooperating().save(tmp_path / "model.rocfuse")
    launches = rocfuse.load(tmp_path / "model.rocfuse").report()["launches"]
    assert [launch["cooperative"] for launch in launches] == [False, True, False]
