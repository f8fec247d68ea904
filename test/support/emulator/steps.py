"""What runs each instruction, and what the scheduler must know of it."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from support.emulator import accesses, counters, lanes, matrix
from support.emulator.arithmetic import arithmetic
from support.emulator.errors import Unsupported
from support.emulator.instruction import vector_halves
from support.emulator.translation import translated


class Step(NamedTuple):
    run: Callable
    """A branch's returns how far it goes, and a memory access's what `counters.issue` takes."""
    size: int
    named: int
    """The halves of vector registers that it reads or writes, other than `results`."""
    results: int
    """Those that it writes some time later."""
    counter: str | None
    control: str | None


def _nothing(x):
    return lambda wave: None


def _unknown(x):
    raise Unsupported("the driver has no check for it")


def _wait(x):
    return partial(counters.wait, limits=counters.limits_of(x))


def _arrive(x):
    def run(wave):
        wave.lds.arrive(wave)
        wave.left_stores_open = counters.has_shared_stores(wave)

    return run


def _branch(x):
    by_tinygrad = translated(x)

    def run(wave):
        by_tinygrad(wave)
        return wave.pc[0] - by_tinygrad.address

    return run


_MAKERS = {
    r"s_c?branch.*": _branch,
    r"s_waitcnt(_vscnt)?|s_wait_(load|store|ds)cnt.*": _wait,
    r"s_barrier(_signal)?": _arrive,
    r"s_(wait.*|barrier_wait|endpgm|nop|sleep|setprio|delay_alu|clause|sendmsg)": _nothing,
    r"s_(set_)?inst_prefetch.*|(buffer|global)_(gl\d_)?(inv|wb).*": _nothing,
    r"s_load_.*": accesses.scalar_load,
    r"global_load_lds_.*": accesses.global_load_to_lds,
    r"global_load_tr_b128": accesses.global_load_transposed,
    r"global_(load|store)_(?!tr|addtid).*": accesses.global_access,
    r"global_atomic_(add|sub)(_u32)?": accesses.atomic_add,
    r"buffer_(load|store)_(?!.*format).*": accesses.buffer_access,
    r"ds_read_b64_tr_b16": accesses.lds_read_transposed,
    r"ds_(read|write|load|store)(?!.*(_tr|addtid|xchg)).*": accesses.lds_access,
    r"ds_swizzle_b32": lanes.swizzle,
    r"ds_b?permute_b32": translated,
    r"(global|buffer|flat|ds)_.*": _unknown,
    r"v_.*_dpp": lanes.dpp,
    r"v_permlanex?16_b32": lanes.permute_rows,
    r"v_permlane(16|32)_swap_.*": lanes.swap_rows,
    r"v_mfma_.*": matrix.mfma,
    r"v_wmma_.*": matrix.wmma,
    r"v_.*": arithmetic,
    r".*": translated,
}
"""By name. The first that matches counts."""

_CONTROLS = {
    r"s_c?branch": "branch",
    r"s_barrier(_wait|$)": "barrier",
    r"s_endpgm": "end",
    r"s_sleep|global_atomic|(global|buffer)_load.* (sc1|glc|scope:)": "poll",
}
"""By the start of the text. After a poll, other waves get a turn."""


@cache
def step_of(x):
    make = next(make for pattern, make in _MAKERS.items() if re.fullmatch(pattern, x.name))
    control = next((kind for pattern, kind in _CONTROLS.items() if re.match(pattern, x.text)), None)
    results = counters.results_of(x)
    named = vector_halves(" ".join(x.operands[1:]) if results else x.text)
    return Step(make(x), 4 * len(x.words), named, results, counters.counter_of(x), control)
