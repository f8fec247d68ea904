"""`scf.while`, and waits that could hang."""

import numpy as np
import pytest
from support.handoff_kernels import (
    MEMORY,
    THREADS,
    add,
    by_first,
    fence,
    handoff_ir,
    place,
    point,
    poll,
)
from support.simulated_kernels import kernel

from rocfuse.checking.simulator.faults import SimulationFault
from rocfuse.checking.simulator.kernel import SimulatedKernel

GROUPS = 4
X = np.arange(GROUPS * THREADS, dtype=np.float32).reshape(GROUPS, THREADS)


def spin(look, wanted="%i1"):
    """Counts its rounds, so that no two of them are alike."""
    return f"""%rounds = scf.while (%n = %i0) : (i32) -> i32 {{
          %seen = {look}
          %again = arith.cmpi ne, %seen, {wanted} : i32
          scf.condition(%again) %n : i32
        }} do {{ ^bb0(%n: i32):
          %more = arith.addi %n, %i1 : i32
          scf.yield %more : i32
        }}"""


def running_sum(wait=None, acquire=None, start="%c0", **options):
    """Each workgroup but `start` waits for the sum of the rows before its own."""
    wait = by_first(spin(poll())) if wait is None else wait
    acquire = fence("acquire") if acquire is None else acquire
    body = f"""%minus = arith.constant -1 : i32
        {place("%mine", "%bid")}
        %waits = arith.cmpi ne, %bid, {start} : index
        %before = scf.if %waits -> f32 {{
          {point("%flag", "%bid")}
          {wait}
          gpu.barrier
          {acquire}
          {by_first(f"%was = {add('%minus')}")}
          %theirs = arith.subi %mine, %c{THREADS} : index
          %v = memref.load %parts[%theirs] : {MEMORY}
          scf.yield %v : f32
        }} else {{ scf.yield %zero : f32 }}
        %own = memref.load %x[%mine] : {MEMORY}
        %sum = arith.addf %before, %own : f32
        memref.store %sum, %y[%mine] : {MEMORY}
        memref.store %sum, %parts[%mine] : {MEMORY}
        {fence("release")}
        gpu.barrier
        %next = arith.addi %bid, %c1 : index
        {point("%theirs", "%next")}
        %is_followed = arith.cmpi ult, %next, %c{GROUPS} : index
        scf.if %is_followed {{ {by_first(f"%old = {add('%i1', pointer='%theirs')}")} }}"""
    return launch(body, **options)


def launch(body, outputs=(1,), **options):
    y = np.zeros_like(X)
    args = [X, y, np.zeros_like(X), np.zeros(GROUPS + 1, np.int32)]
    simulated = SimulatedKernel(handoff_ir(body))
    simulated.launch([GROUPS], [THREADS], args, outputs, scratch=[2, 3], **options)
    return y


@pytest.mark.parametrize("order", ["forward", "reversed", 3])
@pytest.mark.parametrize(
    ("wait", "acquire"),
    [(None, None), (by_first(spin(add("%i0"))), None), (spin(poll("acquire")), "")],
    ids=["load", "add-zero", "every-thread-acquires"],
)
def test_resident_workgroups_may_wait(wait, acquire, order):
    assert (running_sum(wait, acquire, resident=True, order=order) == X.cumsum(axis=0)).all()


@pytest.mark.parametrize("look", [poll(), add("%i0")], ids=["load", "add-zero"])
def test_others_may_not(look):
    with pytest.raises(SimulationFault, match=r"flag [123] of .* could hang: .* not cooperative"):
        running_sum(by_first(spin(look)))


def test_a_wait_is_a_fault_even_if_this_order_lets_it_end_at_once():
    body = f"""{point("%flag", "%c0")}
        %all = arith.constant {GROUPS} : i32
        {by_first(f"%old = {add('%i1')} {spin(poll(), '%all')}")}"""
    with pytest.raises(SimulationFault, match="which another workgroup sets, could hang"):
        launch(body, outputs=())


def test_a_workgroup_may_wait_for_itself():
    body = f"""{point("%flag", "%bid")}
        %minus = arith.constant -1 : i32
        {by_first(f"%old = {add('%i1')} {spin(poll())} %was = {add('%minus')}")}
        {place("%mine", "%bid")}
        %own = memref.load %x[%mine] : {MEMORY}
        memref.store %own, %y[%mine] : {MEMORY}"""
    assert (launch(body) == X).all()


def test_a_wait_that_no_workgroup_can_end():
    message = r"scf.while on line \d+, workgroup \(0, 0, 0\).* flag 0 .* no workgroup can end it"
    with pytest.raises(SimulationFault, match=message):
        running_sum(start="%c9", resident=True)


def test_a_wait_does_not_stand_for_an_acquire():
    with pytest.raises(SimulationFault, match="no acquire fence after its atomic"):
        running_sum(acquire="", resident=True)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("look", ["arith.addi %i0, %i0 : i32", add("%minus")], ids=["idle", "busy"])
def test_any_other_endless_loop(look, resident, monkeypatch):
    monkeypatch.setattr("rocfuse.checking.simulator.waiting.MOST_ROUNDS", 300)
    body = f"%minus = arith.constant -1 : i32 {point('%flag', '%c0')} {by_first(spin(look))}"
    with pytest.raises(SimulationFault, match="endless after 300 rounds"):
        launch(body, resident=resident)


def test_threads_leave_a_while_loop_with_their_own_values():
    body = """%base = arith.muli %bid, %c32 : index
        %at = arith.addi %base, %tid : index
        %start = arith.addi %at, %c1 : index
        %end:2 = scf.while (%n = %start, %steps = %c0) : (index, index) -> (index, index) {
          %again = arith.cmpi ne, %n, %c1 : index
          scf.condition(%again) %steps, %n : index, index
        } do { ^bb0(%steps: index, %n: index):
          %odd = arith.index_cast %n : index to i1
          %triple = arith.muli %n, %c3 : index
          %up = arith.addi %triple, %c1 : index
          %down = arith.divui %n, %c2 : index
          %next = arith.select %odd, %up, %down : index
          %more = arith.addi %steps, %c1 : index
          scf.yield %next, %more : index, index
        }
        %result = arith.index_cast %end#0 : index to i64
        memref.store %result, %out[%at] : memref<?xi64, 1>"""

    def collatz(n):
        steps = 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    out = np.zeros(96, np.int64)
    kernel("%out: memref<?xi64, 1>", body).launch([3], [32], [out], [0])
    assert out.tolist() == [collatz(n) for n in range(1, 97)]


def store_word(index="%i0", how='atomic syncscope("DEVICE") monotonic'):
    address = f"llvm.getelementptr %flags[{index}] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i64"
    body = f"""%word = arith.constant {2**32 * 7} : i64
        %at = {address}
        llvm.store %word, %at {how} {{alignment = 8 : i64}} : i64, !llvm.ptr<1>"""
    flags = np.zeros(4, np.int32)
    only_flags = SimulatedKernel(handoff_ir(body, parameters="%flags: !llvm.ptr<1>"))
    only_flags.launch((1,), (THREADS,), [flags], [], scratch=[0])


def test_a_word_is_two_flags_and_must_be_left_zero_too():
    with pytest.raises(SimulationFault, match=r"flag 3 of .* is left at 7"):
        store_word("%i1")


@pytest.mark.parametrize(
    ("how", "complaint"),
    [
        ("", "only a monotonic atomic access to an i64 word"),
        ('atomic syncscope("DEVICE") release', "only a monotonic atomic access to an i64 word"),
        ('atomic syncscope("workgroup") monotonic', "must have the device's scope"),
    ],
)
def test_a_word_needs_a_relaxed_atomic_of_the_devices_scope(how, complaint):
    with pytest.raises(SimulationFault, match=complaint):
        store_word(how=how)
