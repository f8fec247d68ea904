"""Checks that a loaded file's launches write each buffer before they read it, and keep it so."""

from bisect import bisect_left
from collections import defaultdict

from rocfuse.runtime.format.manifest import Manifest
from rocfuse.support.errors import Error


def check_order(manifest: Manifest) -> None:
    """`manifest` must have passed `validate`."""
    starting, ending = defaultdict(list), defaultdict(list)
    for name, (first, last) in _lifetimes(manifest).items():
        buffer = manifest.buffers[name]
        if buffer.role == "workspace":
            span = buffer.offset, buffer.offset + buffer.type.bytes, name
            starting[first].append(span)
            ending[last].append(span)
    live: list[tuple[int, int, str]] = []
    for number in range(len(manifest.launches)):
        for span in starting[number]:
            at = bisect_left(live, span)
            for start, stop, name in live[max(at - 1, 0) : at + 1]:
                if start < span[1] and span[0] < stop:
                    clash = f"launch {number} writes {span[2]!r} over {name!r}, which is in use"
                    raise Error(f"invalid program: {clash}")
            live.insert(at, span)
        for span in ending[number]:
            del live[bisect_left(live, span)]


def _lifetimes(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """The first and last launch to use each buffer that launches fill."""
    lifetimes: dict[str, tuple[int, int]] = {}
    filled = manifest.types("workspace") | manifest.types("output")
    for number, launch in enumerate(manifest.launches):
        written = {*launch.outputs, *launch.scratch}
        for name in launch.args:
            if isinstance(name, str) and name in filled and filled[name].size:
                if name not in lifetimes and name not in written:
                    early = f"launch {number} reads {name!r} before any launch writes it"
                    raise Error(f"invalid program: {early}")
                lifetimes[name] = lifetimes.get(name, (number,))[0], number
    return lifetimes
