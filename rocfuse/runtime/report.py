"""A Program described as JSON data: what `rocfuse explain --json` prints."""

import copy
import json
from dataclasses import asdict
from typing import Any

from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Buffer, Kernel, Launch, Manifest


def report(manifest: Manifest) -> dict[str, Any]:
    """The manifest's facts, over whatever the compiler's explanation adds to them."""
    notes = copy.deepcopy(dict(manifest.explanation))
    kernel_notes = notes.pop("kernels", {})
    launch_notes = dict(enumerate(notes.pop("launches", ())))
    facts = {
        "arch": manifest.arch,
        "workspace_bytes": manifest.workspace_bytes,
        "buffers": {name: _buffer(buffer) for name, buffer in manifest.buffers.items()},
        "launches": [
            _merged(_launch(launch), launch_notes.get(index, {}))
            for index, launch in enumerate(manifest.launches)
        ],
        "kernels": {
            name: _merged(_kernel(kernel), kernel_notes.get(name, {}))
            for name, kernel in manifest.kernels.items()
        },
    }
    if manifest.template is not None:
        facts["template"] = json.loads(json.dumps(manifest.template, default=schema.encode))
    if manifest.checks:
        facts["checks"] = {name: list(map(asdict, x)) for name, x in manifest.checks.items()}
    return _merged(facts, notes)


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
