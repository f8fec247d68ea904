"""When buffers are in use, and which of them must therefore keep apart."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.template import Dispatch
from rocfuse.support.errors import Error

Key = TypeVar("Key")
Span = tuple[int, int]
"""The first and the last step that uses a buffer."""


def spans_in(dispatches: Sequence[Dispatch]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for number, dispatch in enumerate(dispatches):
        for name in dispatch.buffers():
            spans[name] = spans.get(name, (number,))[0], number
    return spans


def stacked(spans: Mapping[Key, Span]) -> dict[Key, tuple[Key, ...]]:
    """Drop the buffers into the workspace in order, and list those that each comes to rest on.

    The buffers that a step uses form one pile, so they keep apart whatever their sizes are.
    """
    top: dict[int, Key] = {}
    above = {}
    for name, (first, last) in spans.items():
        steps = range(first, last + 1)
        above[name] = tuple(dict.fromkeys(top[step] for step in steps if step in top))
        top.update(dict.fromkeys(steps, name))
    return above


def check_order(manifest: Manifest) -> None:
    """Launches must write each buffer before they read it. `manifest` has passed `validate`."""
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


def _lifetimes(manifest: Manifest) -> dict[str, Span]:
    """The first and last launch to use each buffer that launches fill."""
    lifetimes: dict[str, Span] = {}
    filled = manifest.types("workspace") | manifest.types("carried") | manifest.types("output")
    for linked in manifest.linked:
        filled.pop(linked, None)
    for number, launch in enumerate(manifest.launches):
        written = {*launch.outputs, *launch.scratch}
        for name in launch.args:
            if isinstance(name, str) and name in filled and filled[name].size:
                if name not in lifetimes and name not in written:
                    early = f"launch {number} reads {name!r} before any launch writes it"
                    raise Error(f"invalid program: {early}")
                lifetimes[name] = lifetimes.get(name, (number,))[0], number
    return lifetimes
