"""`Manifest.explanation`: the compiler's decisions, with what the cost model makes of them."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rocfuse.explain.records import Edge, Origin, RecurrencePath, SourceGraph
from rocfuse.runtime.format import schema
from rocfuse.runtime.format.manifest import Launch, Manifest
from rocfuse.targets import cost
from rocfuse.targets.architectures import architecture
from rocfuse.targets.cost import Work
from rocfuse.targets.products import Gpu, typical_gpu

_LAUNCHES_PER_BARRIER = 0.5
"""The assumed cost of a barrier in a fused recurrence, in launches."""


def explanation(
    manifest: Manifest,
    graph: SourceGraph,
    unfused: Sequence[Edge],
    origins: Sequence[Origin],
    arithmetic: Mapping[str, Work],
    recurrences: Sequence[RecurrencePath],
) -> dict[str, Any]:
    """`origins` go with the manifest's launches, and `arithmetic` with its kernels."""
    gpu, known = typical_gpu(manifest.arch), manifest.explanation.get("kernels", {})
    barriers = Counter({recurrence.kernel: recurrence.barriers for recurrence in recurrences})
    notes = {
        "product": _gpu_facts(gpu, list(arithmetic.values())),
        "graph": graph,
        "unfused": unfused,
        "recurrences": recurrences,
        "launches": [
            asdict(origin)
            | _modelled(launch, arithmetic[launch.kernel], barriers[launch.kernel], gpu)
            for launch, origin in zip(manifest.launches, origins, strict=True)
        ],
        "kernels": {
            name: known.get(name, {}) | {"occupancy": _occupancy(manifest, name, threads)}
            for name, threads in _threads(manifest).items()
        },
    }
    # As plain JSON data, a Program's report is the same before and after it is saved.
    return {**manifest.explanation, **json.loads(json.dumps(notes, default=schema.encode))}


def _gpu_facts(gpu: Gpu, works: Sequence[Work]) -> dict[str, Any]:
    dtypes = dict.fromkeys(work.matrix_dtype for work in works if work.matrix_dtype)
    return asdict(gpu) | {
        "memory_gb_per_s": float(gpu.memory_gb_per_s),
        "cache_gb_per_s": float(gpu.memory_gb_per_s * cost.CACHE_SPEEDUP),
        "vector_tflops": float(gpu.vector_tflops),
        "matrix_tflops_by_dtype": {
            dtype.value: round(cost.matrix_flops_per_second(dtype, gpu) / 1e12, 3)
            for dtype in dtypes
        },
        "launch_us": float(gpu.launch_us),
        "most_occupancy": architecture(gpu.arch).waves_per_simd,
    }


def _modelled(launch: Launch, arithmetic: Work, barriers: int, gpu: Gpu) -> dict[str, Any]:
    traffic = Work(bytes=launch.bytes_read + launch.bytes_written)
    fixed = cost.launch_seconds(gpu)
    parts = {
        "launch": fixed,
        "memory": cost.seconds(traffic, gpu) - fixed,
        "arithmetic": cost.seconds(arithmetic, gpu) - fixed,
        "barriers": barriers * fixed * _LAUNCHES_PER_BARRIER,
    }
    seconds = cost.seconds(traffic + arithmetic, gpu) + parts["barriers"]
    return {
        "instructions": round(arithmetic.instructions),
        "matrix_flops": round(arithmetic.matrix_flops),
        "matrix_dtype": arithmetic.matrix_dtype,
        "modelled_us": round(seconds * 1e6, 3),
        "modelled_bound": max(parts, key=parts.__getitem__),
    }


def _threads(manifest: Manifest) -> dict[str, int]:
    """The number of threads in each kernel's workgroups."""
    launched = {launch.kernel: math.prod(launch.block) for launch in manifest.launches}
    joined = {x.kernel: x.block for x in filter(None, [manifest.persistent])}
    return launched | {form.kernel: form.block for form in manifest.forms()} | joined


def _occupancy(manifest: Manifest, kernel: str, threads: int) -> int:
    used = manifest.kernels[kernel].resources
    return architecture(manifest.arch).occupancy(used.vgprs, used.lds_bytes, threads)
