"""Scratch buffers and flags: in one launch, and from launch to launch of a Program."""

from dataclasses import replace

import numpy as np
import pytest
from support.graphs import graph
from support.handoff_kernels import (
    MEMORY,
    THREADS,
    add,
    by_first,
    fence,
    handoff_ir,
    place,
    point,
    tree_sum_ir,
)

import rocfuse
from rocfuse.checking.check import check
from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.checking.simulator.program import simulate
from rocfuse.runtime.format.manifest import Buffer, Launch
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import DType, TensorType

MINE = place("%mine", "%bid")
IN_FIRST = "%is_0 = arith.cmpi eq, %bid, %c0 : index \n scf.if %is_0"


def launch(body, groups=2, flags=(0, 0), scratch=(2, 3), chip="gfx942", **options):
    x = np.zeros((groups, THREADS), np.float32)
    args = [x, x.copy(), x.copy(), np.array(flags, np.int32)]
    kernel = SimulatedKernel(handoff_ir(body, chip))
    kernel.launch([groups], [THREADS], args, [], scratch=scratch, **options)
    return args


def store(at):
    return f"memref.store %zero, %parts[{at}] : {MEMORY}\n"


def load(at, name="%v"):
    return f"{name} = memref.load %parts[{at}] : {MEMORY}\n"


def signal(counter):
    """Everything that orders two workgroups, if they name the same counter."""
    return f"""{point("%flag", counter)} {fence("release")} gpu.barrier
        {by_first(f"%old = {add('%i1')}")} gpu.barrier {fence("acquire")}\n"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (load("%tid"), "read of unwritten memory at offset 0"),
        (store("%c128"), "out-of-bounds write"),
        (store("%tid"), r"write of offset 0 .* workgroup \(1, 0, 0\) wrote: .* no counter"),
        (store("%bid"), "write of offset 0 .* no barrier"),
        (f"{MINE} {store('%mine')} {load('%tid')}", "read of offset 0 .* updated no counter"),
        (f"{IN_FIRST} {{ {store('%tid')} {load('%mirror')} }}", "offset 63 .* no barrier"),
        (f"{MINE} {store('%mine')} {signal('%bid')} {load('%tid')}", "no chain of atomics"),
        (f"{MINE} {signal('%c0')} {store('%mine')} {load('%tid')}", "no counter since"),
        (
            f"{MINE} {store('%mine')} {signal('%c0')} {load('%tid')}"
            f"{IN_FIRST} {{ {store('%tid')} }}",
            "write of offset 0 .* several workgroups read",
        ),
        (
            f"{IN_FIRST} {{ {store('%tid')} gpu.barrier {load('%c0')} {store('%tid')} }}",
            "write of offset 0 .* several threads of workgroup",
        ),
        (signal("%c2"), r"out-of-bounds update of 1 element at offset 2 .* \(2 long\)"),
        (signal("%c1"), "flag 1 of argument 3 is left at 2"),
        (
            signal("%c0").replace('DEVICE") mono', 'workgroup") mono'),
            "must have the device's scope",
        ),
        (fence("release", "device"), 'gfx942 has no syncscope "device"'),
        (fence("seq_cst"), "the ordering must be"),
        (signal("%c0").replace("atomicrmw add", "atomicrmw xchg"), "only an atomic add"),
        ("%v = llvm.load %flags : !llvm.ptr<1> -> i32", "must be atomic"),
        ("%p = llvm.getelementptr %flags[1] : (!llvm.ptr<1>) -> !llvm.ptr<1>, i8", "i32 flags"),
    ],
    ids=lambda value: "" if "%" in value or "llvm" in value else value,
)
def test_misuse(body, message):
    with pytest.raises(SimulationFault, match=message):
        launch(body)


def test_a_write_must_be_ordered_after_another_workgroups_read():
    body = f"{IN_FIRST} {{ {load('%tid')} }} else {{ {store('%tid')} }}"
    with pytest.raises(SimulationFault, match=r"write of offset 0 .* \(0, 0, 0\) read: "):
        launch(body, written=[None, None, np.ones(2 * THREADS, bool), None])


def test_how_flags_are_passed():
    with pytest.raises(SimulationFault, match="flag 1 of argument 3 starts at 7"):
        launch("", flags=(0, 7))
    with pytest.raises(SimulationFault, match="points to flags, so it must be scratch"):
        launch("", scratch=[2])


def test_the_order_decides_who_draws_which_ticket():
    body = f"""%flag = llvm.getelementptr %flags[1] : (!llvm.ptr<1>) -> !llvm.ptr<1>, i32
        scf.if %first {{
          %old = {add("%i1")}
          %ticket = arith.sitofp %old : i32 to f32
          memref.store %ticket, %parts[%bid] : {MEMORY}
        }}"""

    def tickets(order):  # more than one batch of them
        args = launch(body, 200, order=order, workgroups=range(200))
        return args[2].ravel()[:200].tolist()

    assert tickets("forward") == tickets("reversed")[::-1] == sorted(tickets(1)) == [*range(200)]
    assert tickets("forward") != tickets(1) == tickets(1) != tickets(2)
    with pytest.raises(rocfuse.Error, match="the order must be"):
        tickets("backward")


FILL = handoff_ir(
    f"""%v = memref.load %x[%tid] : {MEMORY}
    memref.store %v, %parts[%tid] : {MEMORY}""",
    parameters=f"%x: {MEMORY}, %parts: {MEMORY}",
)
FINISH = handoff_ir(
    f"""{load("%tid")} %w = memref.load %x[%tid] : {MEMORY}
    %sum = arith.addf %v, %w : f32
    memref.store %sum, %y[%tid] : {MEMORY}""",
    parameters=f"%x: {MEMORY}, %y: {MEMORY}, %parts: {MEMORY}",
)
X = np.arange(THREADS, dtype=np.float32)


@pytest.fixture(scope="module")
def doubling():
    """x + x, in a launch that fills part of a scratch buffer and one that reads it."""
    model = graph(lambda b, x: b.op("hip.add", x, x), f"{THREADS}xf32")
    manifest = rocfuse.compile(model, arch="gfx942").manifest
    [kernel], [x], [y] = (
        manifest.kernels.values(),
        manifest.types("input"),
        manifest.types("output"),
    )
    kernels = {
        name: replace(kernel, name=name, target_ir=text)
        for name, text in (("fill", FILL), ("finish", FINISH), ("tree", tree_sum_ir(fan=1)))
    }
    parts = TensorType((2 * THREADS,), DType.F32)
    buffers = {
        "x": replace(manifest.buffers[x], name="x"),
        "y": replace(manifest.buffers[y], name="y"),
        "parts": Buffer("parts", "workspace", parts),
        "t": Buffer("t", "workspace", TensorType.of(X), parts.bytes // 2),
        "other": Buffer("other", "workspace", parts, parts.bytes),
        "flags": Buffer("flags", "flags", TensorType((1,), DType.I32)),
    }

    def with_launches(*steps):
        """Each step is `kernel: inputs: outputs: scratch`."""
        launches = []
        for step in steps:
            (name,), inputs, outputs, scratch = (tuple(part.split()) for part in step.split(":"))
            args = inputs + outputs + scratch
            launches.append(
                Launch(name, (1, 1, 1), (THREADS, 1, 1), args, outputs, 0, 0, 0, scratch)
            )
        changes = {"buffers": buffers, "kernels": kernels, "launches": tuple(launches)}
        return replace(manifest, workspace_bytes=2 * parts.bytes, **changes)

    return with_launches


TWO_KERNELS = ("fill: x:: parts", "finish: x: y: parts")


def test_check_judges_two_kernels_by_the_second(doubling):
    manifest = doubling(*TWO_KERNELS)
    results = check(Program(manifest, None, {}))
    assert [(r.kernel, r.passed, r.elements) for r in results] == [
        ("fill", True, 0),
        ("finish", True, THREADS),
    ]
    wrong = replace(manifest.kernels["fill"], target_ir=FILL.replace("%x[%tid]", "%x[%mirror]"))
    broken = replace(manifest, kernels=manifest.kernels | {"fill": wrong})
    assert [result.passed for result in check(Program(broken, None, {}))] == [True, False]


def test_launches_share_flags(doubling):
    manifest = doubling("tree: x: t: other flags", "tree: t: y: other flags")
    assert (simulate(manifest, {"x": X}, order="reversed")["y"] == X).all()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (TWO_KERNELS[1:], "read of unwritten memory at offset 0 of 'parts'"),
        ((TWO_KERNELS[0], "fill: x:: other", TWO_KERNELS[1]), "read of unwritten memory"),
        ((TWO_KERNELS[0], "fill: parts:: other"), "reads 'parts', which kernel 'fill' used as"),
        ((TWO_KERNELS[0], "finish: x: t: parts"), "output 't' overlaps 'parts'"),
        (("fill: x: t:", "fill: t:: parts"), "scratch 'parts' overlaps 't'"),
        (("fill: x: t:", TWO_KERNELS[0], "fill: t: y:"), "overwrote with 'parts'"),
        (("tree: x: y: parts other",), "and faults are passed as pointers, and 'other'"),
        (("fill: x:: flags",), "and faults are passed as pointers, and 'flags'"),
    ],
)
def test_a_bad_plan(doubling, steps, message):
    with pytest.raises(SimulationFault, match=message):
        simulate(doubling(*steps), {"x": X})
