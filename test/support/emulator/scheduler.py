"""Runs the waves of a launch in a random order, each for as long as it can go on."""

import itertools
import math
import random
from collections import deque

import numpy as np
from support.emulator import counters
from support.emulator.errors import Fault, Unsupported
from support.emulator.lds import Lds
from support.emulator.memory import Memory, Region
from support.emulator.steps import step_of
from support.emulator.wave import Wave

MOST_BRANCHES = 200_000
"""Of one wave, after which it is taken to hang."""


def _has_hazard(wave, step):
    """A load may overwrite the result of an earlier one only if the two finish in order."""
    if step.named & wave.awaited:
        return True
    other = "vector" if step.counter == "lds" else "lds"
    return bool(step.results & counters.awaited_of(wave, other))


class Scheduler:
    def __init__(self, call, regions):
        kernel = call.function
        self._kernel, self._launch, self._random = kernel, call.launch, random.Random(0)
        if (threads := math.prod(call.launch.block)) > kernel.most_threads:
            raise Fault(f"{kernel.name} takes {kernel.most_threads} threads, not {threads}")
        self._waves = math.ceil(threads / kernel.wave_size)
        self._kernarg = kernel.kernarg_segment(call)
        arguments = Region("the arguments", self._kernarg.ctypes.data, self._kernarg.size)
        self._memory = Memory([*regions, arguments])
        self._steps = {}

    def run(self, groups=None, resident=1):
        """All the workgroups of a cooperative launch take turns, or else `resident` of them."""
        groups = list(groups or itertools.product(*map(range, self._launch.grid)))
        self._random.shuffle(groups)
        queue = deque(map(self._workgroup, groups))
        with np.errstate(all="ignore"):
            while queue:
                if not next(queue[0], False):
                    queue.popleft()
                elif self._launch.cooperative:
                    queue.rotate(-1)
                else:
                    queue.insert(resident - 1, queue.popleft())

    def executed(self):
        """The instructions that some wave has come to."""
        return {self._kernel.instructions[offset] for offset in self._steps}

    def _workgroup(self, group):
        """A barrier counts waves, wherever in the code they are, and those that ended are out."""
        kernel, launch = self._kernel, self._launch
        lds = Lds(kernel.lds_bytes + launch.dynamic_lds_bytes)
        shared = kernel.user_registers(self._kernarg.ctypes.data), lds, self._memory
        waves = [Wave.start(kernel, launch.block, group, n, *shared) for n in range(self._waves)]
        running, waiting = [self._wave(wave, group) for wave in waves], []
        while running:
            self._random.shuffle(running)
            stops = [(wave, next(wave, "end")) for wave in running]
            waiting += [wave for wave, stop in stops if stop == "barrier"]
            running = [wave for wave, stop in stops if stop == "poll"]
            if not running:
                lds.release()
                for wave in waves:
                    wave.follows_open_stores = any(x.left_stores_open for x in waves)
                running, waiting = waiting, []
            yield True

    def _wave(self, wave, group):
        """Yields at each barrier and each poll."""
        steps, offset, branches = self._steps, 0, 0
        try:
            while True:
                step = steps.get(offset) or self._prepare(offset)
                run, size, named, results, counter, control = step
                if (named | results) & wave.awaited and _has_hazard(wave, step):
                    raise Fault("it uses the result of a load that has not been waited for")
                outcome = run(wave)
                if counter:
                    counters.issue(wave, counter, results, outcome)
                if control == "branch":
                    size, branches = outcome, branches + 1
                    if branches > MOST_BRANCHES:
                        raise Fault("the wave does not end")
                elif control == "end":
                    return counters.wait(wave, dict.fromkeys(wave.in_flight, 0))
                elif control == "barrier" and not wave.lds.has_arrived(wave):
                    raise Fault("it waits at a barrier that it has not signalled")
                elif control:
                    yield control
                offset += size
        except (Fault, Unsupported) as problem:
            place = f"{self._kernel.name}+{offset:#x} `{self._kernel.instructions[offset].text}`"
            problem.args = (f"{place}, in wave {wave.number} of workgroup {group}: {problem}",)
            raise

    def _prepare(self, offset):
        return self._steps.setdefault(offset, step_of(self._kernel.instructions[offset]))
