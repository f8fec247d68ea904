"""The recurrence schedules: their configs, their exchange of states, and their code."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.checked import assembly, checked, with_config
from support.graphs import ARCHITECTURES, main_graph

import rocfuse
from rocfuse import mlir
from rocfuse.checking.reference.evaluator import expect
from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.op_cases import Case, module_of
from rocfuse.checking.selftest.recurrence_variants import call
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.program import simulate
from rocfuse.dialects import table
from rocfuse.dialects.ops.recurrences import recurrence_of
from rocfuse.elements.index import Var
from rocfuse.lowering.families.recurrence.defaults import why_per_step
from rocfuse.targets import architectures
from rocfuse.targets.architectures import architecture
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

TARGETS = (*ARCHITECTURES, "sm_80", "sm_90")


def recurrent(steps, batch, hidden, cell="lstm", dtype=DType.F32, direction="bidirectional"):
    """A module of the op alone, and its inputs."""
    data = Data(dtype, 0)
    inputs, attributes = call(data, cell, steps, batch, hidden, "bias h c", direction=direction)
    return module_of([Case(f"rocfuse.{cell}", tuple(inputs), attributes)])[:2]


def configured(config, *shape, arch="gfx942", **options):
    module, inputs = recurrent(*shape, **options)
    program = rocfuse.compile(with_config(module, f"recurrence:v1:{config}", arch), arch)
    return program.manifest, dict(zip(program.inputs, inputs))


def bits(outputs):
    return [array.tobytes() for array in outputs.values()]


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_only_the_lanes_decide_the_bits(cell):
    """Three steps are odd, so that a team's second tile starts on the other set of words."""
    configs = ["numWaves=1,rows=2,teams=2", "numWaves=4,rows=4,teams=1", "rows=2,perStep=1"]
    first, *others = (configured(f"lanes=4,{config}", 3, 5, 21, cell=cell) for config in configs)
    wanted = bits(simulate(*first))
    assert [bits(simulate(*other)) for other in others] == [wanted] * 2
    assert bits(simulate(*first, order="reversed" if cell == "lstm" else 1)) == wanted


def test_the_exchange_needs_a_cooperative_launch_and_both_sets_of_words():
    manifest, inputs = configured("lanes=4,numWaves=1", 4, 1, 40, direction="forward")
    [launch], [kernel] = manifest.launches, manifest.kernels.values()
    with pytest.raises(SimulationFault, match="the launch is not cooperative"):
        simulate(replace(manifest, launches=(replace(launch, cooperative=False),)), inputs)
    # The one remainder by 2 chooses the set. Without it a word is overwritten before it is read.
    two = re.search(r'(%\d+) = "arith.constant"\(\) <{value = 2 : i32}>', kernel.target_ir)[1]
    one_set, count = re.subn(
        rf'"arith.remui"\(%\w+, {two}\)', f'"arith.remui"({two}, {two})', kernel.target_ir
    )
    assert count == 1
    with pytest.raises(SimulationFault, match=r"hangs: no workgroup can end it|race"):
        simulate(
            replace(manifest, kernels={kernel.name: replace(kernel, target_ir=one_set)}), inputs
        )


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("recurrence:v1:lanes=12", "lanes must be a power of two up to 32"),
        ("recurrence:v1:lanes=64", "lanes must be a power of two up to 32"),
        ("recurrence:v1:lanes=4,rows=8", "rows must be a power of two up to lanes"),
        ("recurrence:v1:lanes=2", r"need about \d+ registers"),
        ("recurrence:v1:lanes=32", "need 128 workgroups at once, and Radeon 8060S has room for 20"),
        ("recurrence:v1:lanes=4,teams=1,perStep=1", "teams is only for the single launch"),
        ("reduce:v1:lanes=4", "a recurrent op needs recurrence:v1:"),
    ],
)
def test_an_unsuitable_config_is_refused(config, complaint):
    module, _ = recurrent(2, 1, 256)
    with pytest.raises(rocfuse.Error, match=complaint):
        rocfuse.compile(with_config(module, config, "gfx1151"), "gfx1151")


def test_a_huge_hidden_size_runs_per_step_with_one_kernel_for_all_steps():
    report = rocfuse.compile(recurrent(1000, 1, 512)[0], "gfx1151").report()
    [path] = report["recurrences"]
    assert "hidden size 512 need 32 workgroups at once, and Radeon 8060S has" in path["reason"]
    *steps, last = report["launches"]
    assert [(x["kernel"], x["args"][-1]) for x in steps] == [
        (path["kernel"], n) for n in range(1001)
    ]
    assert len(last["outputs"]) == 3 and len(report["kernels"]) == 2


@pytest.mark.parametrize("arch", architectures.ARCHITECTURES)
def test_the_manual_has_the_largest_hidden_sizes_that_are_fused(arch):
    def largest(direction):
        module, _ = recurrent(1, 1, 1, direction=direction)
        [op] = [x for x in mlir.body_of(main_graph(module)) if x.name == "rocfuse.lstm"]
        space, target = recurrence_of(table.view(op.operation)), architecture(arch)
        sizes = (128, 256, 384, 512, 768, 1024, 2048)
        return max(n for n in sizes if not why_per_step(replace(space, unit=Var("u", n)), target))

    manual = (Path(__file__).parents[2] / "docs/internals/recurrences.md").read_text()
    listed = re.search(rf"^\|[^|]*\b{arch}\b[^|]*\| (\d+) \| (\d+) \|$", manual, re.MULTILINE)
    assert [largest("forward"), largest("bidirectional")] == [int(n) for n in listed.groups()]


def launched_kernel(program):
    """The others are those of its per-step fallback."""
    [launch] = program.manifest.launches
    return program.manifest.kernels[launch.kernel]


def assert_no_scratch(arch, *shape, **options):
    program = rocfuse.compile(recurrent(*shape, **options)[0], arch)
    assert {kernel["scratch_bytes"] for kernel in program.report()["kernels"].values()} == {0}
    return program


@pytest.mark.parametrize(("arch", "dtype"), [*zip(TARGETS, [DType.F32, DType.F16] * 4)])
def test_a_speech_models_lstm_is_one_launch_without_scratch(arch, dtype):
    [launch] = assert_no_scratch(arch, 256, 1, 256, dtype=dtype).manifest.launches
    assert launch.cooperative


@pytest.mark.parametrize(
    ("arch", "poll"),
    [("gfx942", r"global_load_dwordx2 .* sc1"), ("gfx1201", r"global_load_b64 .* scope:SCOPE_DEV")],
)
def test_a_step_polls_past_the_caches_and_is_not_unrolled(arch, poll):
    program = rocfuse.compile(recurrent(256, 1, 256)[0], arch)
    code = assembly(program, launched_kernel(program))
    assert len(re.findall(poll, code)) == 1


@pytest.mark.large
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_no_default_config_spills(arch, cell):
    for batch, hidden in (1, 128), (64, 128), (64, 256), (5, 300), (16, 512), (1, 768), (4, 1024):
        assert_no_scratch(arch, 4, batch, hidden, cell=cell, direction="forward")


@pytest.mark.parametrize(("batch", "rows"), [(8, 2), pytest.param(64, 16, marks=pytest.mark.large)])
def test_a_batch_gets_the_config_that_was_fastest_on_an_h200(batch, rows):
    kernel = launched_kernel(assert_no_scratch("sm_90", 4, batch, 256))
    assert f"lanes=16,numWaves=8,rows={rows},teams=4," in kernel.perf_config


@pytest.mark.slow
def test_a_batch_beyond_the_gpu_is_walked_in_turns():
    program = checked(recurrent(2, 20, 132, direction="forward")[0], "gfx1103")
    assert program.report()["recurrences"][0]["barriers"] > 2


def test_the_references_bounds_stay_tight_over_many_steps():
    module, inputs = recurrent(200, 1, 32)
    for result in expect(main_graph(module), inputs):
        assert 0 < np.max(result.high - result.low) < 2e-4
