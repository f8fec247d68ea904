"""A Program described as JSON data: what `rocfuse explain --json` prints."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Buffer, Kernel, Launch, Manifest
from rocfuse.runtime.format.nesting import calls_around
from rocfuse.runtime.format.template import Template
from rocfuse.runtime.persistent.stretches import stretches_of


def report(
    manifest: Manifest, template: Template | None = None, dispatches: Sequence[int] = ()
) -> dict[str, Any]:
    """The manifest's facts, over whatever the compiler's explanation adds to them.

    If its launches were made from a `template`, `dispatches` has the number of each one's dispatch.
    """
    notes = copy.deepcopy(dict(manifest.explanation))
    notes.pop("template", None)  # only the manifest's own has been checked
    notes.pop("persistent", None)
    homes = _homes(template, dispatches) if template else [(0, None)] * len(manifest.launches)
    kernel_notes = notes.pop("kernels", {})
    launch_notes = dict(enumerate(notes.pop("launches", ())))
    facts = {
        "arch": manifest.arch,
        "workspace_bytes": manifest.workspace_bytes,
        "weight_bytes": sum(tensor.bytes for tensor in manifest.types("weight").values()),
        "buffers": {name: _buffer(buffer) for name, buffer in manifest.buffers.items()},
        "launches": [
            _merged(_launch(launch) | {"stage": stage, "body": body}, launch_notes.get(index, {}))
            for index, (launch, (stage, body)) in enumerate(
                zip(manifest.launches, homes, strict=True)
            )
        ],
        "kernels": {
            name: _merged(_kernel(kernel), kernel_notes.get(name, {}))
            for name, kernel in manifest.kernels.items()
        },
    }
    if manifest.template is not None:
        facts["template"] = json.loads(json.dumps(manifest.template, default=schema.encode))
    if manifest.persistent is not None:
        joined = _stretches(manifest, [stage for stage, _ in homes])
        facts["persistent"] = {"kernel": manifest.persistent.kernel, "stretches": list(joined)}
    if manifest.state:
        facts["state"] = list(map(asdict, manifest.state))
    if manifest.checks:
        facts["checks"] = {name: list(map(asdict, x)) for name, x in manifest.checks.items()}
    return _merged(facts, notes)


def _homes(template: Template, dispatches: Sequence[int]) -> list[tuple[int, str | None]]:
    """The stage of each of these dispatches, and the name of the body that it is in."""
    bodies = [calls[-1].body.name if calls else None for calls in calls_around(template.stages)]
    stages = [stage for stage, numbers in enumerate(template.ranges) for _ in numbers]
    return [(stages[number], bodies[stages[number]]) for number in dispatches]


def _stretches(manifest: Manifest, stages: Sequence[int]) -> Iterator[list[int]]:
    """The first and the last of each run of launches that become one. None spans two stages."""
    for _, numbers in groupby(range(len(stages)), stages.__getitem__):
        own = list(numbers)
        for stretch in stretches_of([manifest.launches[n] for n in own], manifest.persistent):
            if len(stretch) > 1:
                yield [own[stretch[0]], own[stretch[-1]]]


def _merged(facts: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
    return facts | {key: note for key, note in notes.items() if key not in facts}


def _buffer(buffer: Buffer) -> dict[str, Any]:
    return {
        "bytes": buffer.type.bytes,
        "role": buffer.role,
        "shape": list(buffer.type.shape),
        "dtype": str(buffer.type.dtype),
        "offset": buffer.offset,
    }


def _launch(launch: Launch) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(launch).items()}


def _kernel(kernel: Kernel) -> dict[str, Any]:
    return {
        "kind": kernel.kind,
        "ops": list(kernel.ops),
        "perf_config": kernel.perf_config,
        "index_bits": kernel.index_bits,
        **asdict(kernel.resources),
    }
