"""Whole Programs, and what a bad buffer plan does to them."""

import numpy as np
import pytest
from support.simulated_kernels import target_ir

import rocfuse
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.program import SimulatedProgram, simulate
from rocfuse.runtime.format.manifest import Buffer, Kernel, Launch, Manifest, Resources
from rocfuse.types.datatypes import DType, TensorType

ADD = target_ir(
    "%a: memref<8xf32, 1>, %b: memref<8xf32, 1>, %out: memref<8xf32, 1>",
    """%x = memref.load %a[%tid] : memref<8xf32, 1>
    %y = memref.load %b[%tid] : memref<8xf32, 1>
    %sum = arith.addf %x, %y : f32
    memref.store %sum, %out[%tid] : memref<8xf32, 1>""",
)
X = np.arange(8, dtype=np.float32).reshape(2, 4)
ARRAYS = {"x": X, "w": np.ones_like(X)}
STEPS = ("x w p", "p p q", "q x r", "r q y")


def manifest(steps=STEPS, **offsets):
    tensor = TensorType((2, 4), DType.F32)
    roles = {"x": "input", "w": "weight", "y": "output"}
    buffers = {name: Buffer(name, role, tensor) for name, role in roles.items()}
    for name, offset in ({"p": 0, "q": 32, "r": 0} | offsets).items():
        buffers[name] = Buffer(name, "workspace", tensor, offset)
    kernel = Kernel("k", "elementwise", (), "", 32, Resources(0, 0, 0, 0), b"", "", ADD)
    launches = tuple(
        Launch("k", (1, 1, 1), (8, 1, 1), tuple(step.split()), (step[-1],), 0, 0) for step in steps
    )
    return Manifest("gfx942", buffers, 96, {"k": kernel}, launches, {}, ())


def test_a_plan_that_reuses_dead_buffers():
    program = SimulatedProgram(manifest())
    first = program.run(ARRAYS)
    second = program.run(ARRAYS | {"x": np.asfortranarray(-X)})
    assert list(first) == ["y"]
    assert (first["y"] == 5 * X + 4).all()
    assert (second["y"] == 4 - 5 * X).all()


def test_the_observer_sees_each_launch():
    seen = []

    def observe(launch, args, counters):
        seen.append((launch.outputs, args[2][0, 1], counters.bytes_written))

    simulate(manifest(), ARRAYS, observe, count=True)
    assert seen == [(("p",), 2, 32), (("q",), 4, 32), (("r",), 5, 32), (("y",), 9, 32)]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (manifest(q=16), "output 'q' overlaps 'p'"),
        (manifest(("x w p", "x x r", "p r y")), "reads 'p', which kernel 'k' overwrote with 'r'"),
        (manifest(STEPS[1:]), "reads 'p', which no launch has written"),
        (manifest(STEPS[:3]), "no launch writes output 'y'"),
        (manifest(("w w x",)), "'x' cannot be an output"),
        (manifest(q=80), "lie in the workspace of 96 bytes"),
        (manifest(q=40), "multiple of 16"),
    ],
)
def test_a_bad_plan(broken, message):
    with pytest.raises(SimulationFault, match=message):
        simulate(broken, ARRAYS)


def test_bad_arrays():
    with pytest.raises(rocfuse.Error, match="weight 'w' is missing"):
        simulate(manifest(), {"x": X})
    with pytest.raises(rocfuse.Error, match=r"input 'x' must be tensor<2x4xf32>, not float64"):
        simulate(manifest(), ARRAYS | {"x": X.astype(np.float64)})
