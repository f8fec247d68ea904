"""What the tuning database holds, and how an entry follows from the trials."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rocfuse.support.errors import Error

Origin = Literal["measured", "modelled"]
Status = Literal["passed", "wrong", "crashed", "hung", "spills", "refused"]
"""The last two are known without a GPU: the code uses scratch memory, or could not be generated."""

_LEAST_GAIN = 0.02
_SPREADS = 3


@dataclass(frozen=True)
class TunedKernel:
    """A whole fused kernel, with what is needed to check its entries again."""

    digest: str
    numerics: str
    plain_abi: bool
    """Whether it is launched as hip-ep launches: once, and with no workspace."""
    summary: str
    source: str
    """The function of `hip` ops, in generic form. It is empty if the record stands for a whole
    model, whose configs are the names of fusions."""
    scope: str = ""
    """The text of its `Scope`, if it has symbols."""

    def timed_at(self, symbols: Sequence[str]) -> list[int]:
        """The values of all its symbols, in order, with which the summary ends."""
        pattern = ", ".join(rf"{re.escape(name)} = ([0-9]{{1,18}})" for name in symbols)
        if (found := re.search(rf" at {pattern}\Z", self.summary)) is None:
            raise Error(f"the summary {self.summary!r} does not say where the kernel was timed")
        return list(map(int, found.groups()))


@dataclass(frozen=True)
class Key:
    kernel: str
    """A TunedKernel's digest."""
    arch: str
    compute_units: int
    wave_size: int
    generator: str
    """The code generator that built the candidate. Times are compared only within one."""


@dataclass(frozen=True)
class Trial:
    """How one config fared on one GPU model."""

    key: Key
    device: str
    config: str
    status: Status
    seconds: float = 0.0
    spread: float = 0.0
    """The interquartile range of the samples whose median is `seconds`."""
    detail: str = ""


@dataclass(frozen=True)
class Entry:
    """The config that a compile is to use."""

    key: Key
    origin: Origin
    device: str
    config: str
    seconds: float
    default: str
    default_seconds: float
    """The default config's time, or 0 if it did not pass."""
    recorded: float
    """Seconds since the epoch."""

    def outranks(self, other: "Entry") -> bool:
        if self.origin == other.origin == "modelled":
            return self.seconds < other.seconds
        return self.standing > other.standing

    @property
    def standing(self) -> tuple[bool, float]:
        return self.origin == "measured", self.recorded


def kernel_digest(signature: object, numerics: str, plain_abi: bool, scope: str) -> str:
    """`signature` is a KernelGraph's, whose `repr` has no addresses, and names only symbols."""
    return hashlib.sha256(repr((signature, numerics, plain_abi, scope)).encode()).hexdigest()[:32]


def winner(trials: Iterable[Trial], default: str) -> Trial | None:
    """The default keeps its place unless the fastest right config beats it by more than noise."""
    passed = {trial.config: trial for trial in trials if trial.status == "passed"}
    holder = passed.get(default)

    def is_clear_gain(trial: Trial) -> bool:
        if holder is None:
            return True
        noise = max(_LEAST_GAIN * holder.seconds, _SPREADS * max(holder.spread, trial.spread))
        return trial.seconds < holder.seconds - noise

    better = filter(is_clear_gain, passed.values())
    return min(better, key=lambda trial: (trial.seconds, trial.config), default=holder)


def ranked(key: Key, entries: Iterable[Entry], trials: Sequence[Trial]) -> list[Entry]:
    """Rank what a compile under `key` may use, best first. All are of one kernel and GPU model.

    A winner outlives its code generator. It gives way only when a later search has tried its
    config again, or has measured a shorter time on the same device.
    """
    standing: list[Entry] = []
    searched = {key}
    for entry in sorted(entries, key=lambda x: (x.key == key, x.recorded), reverse=True):
        was_retried = any(t.config == entry.config and t.key in searched for t in trials)
        won_nothing = entry.origin == "modelled" and entry.config == entry.default
        if entry.key == key or not (was_retried or won_nothing):
            standing.append(entry)
        searched.add(entry.key)
    measured = [entry for entry in standing if entry.origin == "measured"]
    latest = [entry for entry in measured if entry.device == measured[0].device]
    return list(dict.fromkeys([*sorted(latest, key=lambda x: x.seconds), *measured, *standing]))
