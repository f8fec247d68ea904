"""`Manifest.explanation`: the compiler's decisions, with what the cost model makes of them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rocfuse.explain.records import Edge, Origin, SourceGraph
from rocfuse.runtime import schema
from rocfuse.runtime.manifest import Launch, Manifest
from rocfuse.targets import cost
from rocfuse.targets.architectures import architecture
from rocfuse.targets.cost import Work
from rocfuse.targets.products import Product, typical_product


def explanation(
    manifest: Manifest,
    graph: SourceGraph,
    unfused: Sequence[Edge],
    origins: Sequence[Origin],
    arithmetic: Mapping[str, Work],
) -> dict[str, Any]:
    """`origins` go with the manifest's launches, and `arithmetic` with its kernels."""
    product = typical_product(manifest.arch)
    notes = {
        "product": _product(product, list(arithmetic.values())),
        "graph": graph,
        "unfused": unfused,
        "launches": [
            asdict(origin) | _modelled(launch, arithmetic[launch.kernel], product)
            for launch, origin in zip(manifest.launches, origins, strict=True)
        ],
        "kernels": {
            launch.kernel: {"occupancy": _occupancy(manifest, launch)}
            for launch in manifest.launches
        },
    }
    # As plain JSON data, a Program's report is the same before and after it is saved.
    return {**manifest.explanation, **json.loads(json.dumps(notes, default=schema.encode))}


def _product(product: Product, works: Sequence[Work]) -> dict[str, Any]:
    dtypes = dict.fromkeys(work.matrix_dtype for work in works if work.matrix_dtype)
    return asdict(product) | {
        "memory_gb_per_s": float(product.memory_gb_per_s),
        "cache_gb_per_s": float(product.memory_gb_per_s * cost.CACHE_SPEEDUP),
        "vector_tflops": float(product.vector_tflops),
        "matrix_tflops_by_dtype": {
            dtype.value: round(cost.matrix_flops_per_second(dtype, product) / 1e12, 3)
            for dtype in dtypes
        },
        "launch_us": float(product.launch_us),
        "most_occupancy": architecture(product.arch).waves_per_simd,
    }


def _modelled(launch: Launch, arithmetic: Work, product: Product) -> dict[str, Any]:
    traffic = Work(bytes=launch.bytes_read + launch.bytes_written)
    fixed = cost.launch_seconds(product)
    parts = {
        "launch": fixed,
        "memory": cost.seconds(traffic, product) - fixed,
        "arithmetic": cost.seconds(arithmetic, product) - fixed,
    }
    return {
        "instructions": round(arithmetic.instructions),
        "matrix_flops": round(arithmetic.matrix_flops),
        "matrix_dtype": arithmetic.matrix_dtype,
        "modelled_us": round(cost.seconds(traffic + arithmetic, product) * 1e6, 3),
        "modelled_bound": max(parts, key=parts.__getitem__),
    }


def _occupancy(manifest: Manifest, launch: Launch) -> int:
    used, (x, y, z) = manifest.kernels[launch.kernel].resources, launch.block
    return architecture(manifest.arch).occupancy(used.vgprs, used.lds_bytes, x * y * z)
