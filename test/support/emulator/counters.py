"""The wait counters. Instructions of one counter finish in order, and only when a wait says so."""

import re
from typing import NamedTuple

from support.emulator.instruction import vector_halves
from support.emulator.lds import Touch

_LOW_HALVES = int("01" * 512, 2)
SHARED_STORE = object()
"""What a store returns if it is to a launch's scratch buffers, which other workgroups read."""


class InFlight(NamedTuple):
    results: int
    """The halves of registers that it writes."""
    touch: Touch | None
    """The LDS that it reads or writes."""
    is_shared_store: bool


def counter_of(x):
    """CDNA counts stores with loads, and RDNA counts them apart."""
    if x.name.startswith("ds_"):
        return "lds"
    if not re.match("(global|buffer|scratch)_(?!gl[01]_inv)", x.name):
        return None
    is_load = re.search("_(load|inv$)", x.name) or is_returning_atomic(x)
    return "vector" if is_load or x.family == "cdna" else "store"


def is_returning_atomic(x):
    return x.name.startswith("global_atomic") and len(x.operands) == 4


def is_direct_load(x):
    """Whether it loads straight to LDS."""
    return re.search(r"^global_load_lds_| lds\b", x.text) is not None


def results_of(x):
    returns = re.search("load|read|rtn|permute|swizzle", x.name) and not is_direct_load(x)
    if not (counter_of(x) and (returns or is_returning_atomic(x))):
        return 0
    halves = vector_halves(x.operands[0])
    return halves & (_LOW_HALVES << ("_hi" in x.name)) if "d16" in x.name else halves


def limits_of(x):
    """How many instructions a wait leaves in flight, by counter."""
    if x.name == "s_waitcnt":
        found = re.findall(r"(vm|lgkm)cnt\((\d+)\)", x.text)
        return {"vector" if name == "vm" else "lds": int(count) for name, count in found}
    if x.name == "s_waitcnt_vscnt":
        return {"store": int(x.operands[1], 0)}
    limits = {}
    if re.match("s_wait_(load|store|ds)cnt", x.name):
        count, is_pair = int(x.operands[0], 0), x.name.count("cnt") == 2
        if not x.name.startswith("s_wait_dscnt"):
            limits["vector" if "load" in x.name else "store"] = count >> 8 * is_pair & 63
        if "dscnt" in x.name:
            limits["lds"] = count & 63
    return limits


def issue(wave, counter, results, outcome):
    """`outcome` is what running the instruction returned."""
    is_shared = outcome is SHARED_STORE
    wave.in_flight[counter].append(InFlight(results, None if is_shared else outcome, is_shared))
    wave.awaited |= results


def has_shared_stores(wave):
    return any(entry.is_shared_store for queue in wave.in_flight.values() for entry in queue)


def awaited_of(wave, counter):
    halves = 0
    for entry in wave.in_flight[counter]:
        halves |= entry.results
    return halves


def wait(wave, limits):
    for counter, limit in limits.items():
        queue = wave.in_flight[counter]
        while len(queue) > limit:
            if touch := queue.popleft().touch:
                wave.lds.finish(touch)
    wave.awaited = awaited_of(wave, "vector") | awaited_of(wave, "lds")
