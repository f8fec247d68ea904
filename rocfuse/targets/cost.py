"""The cost model: a roofline with a launch cost. It ranks choices, and is not a measurement."""

from __future__ import annotations

from dataclasses import dataclass

from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.datatypes import DType

CACHE_SPEEDUP = 2.5
"""How much faster than memory the last-level cache is assumed to be."""


@dataclass(frozen=True)
class Work:
    bytes: float = 0
    instructions: float = 0
    """Vector instructions, counted for each lane."""
    matrix_flops: float = 0
    matrix_dtype: DType | None = None

    def __add__(self, other: Work) -> Work:
        return Work(
            self.bytes + other.bytes,
            self.instructions + other.instructions,
            self.matrix_flops + other.matrix_flops,
            self.matrix_dtype or other.matrix_dtype,
        )


def launch_seconds(gpu: Gpu) -> float:
    return gpu.launch_us * 1e-6


def memory_seconds(count: float, gpu: Gpu, *, working_set: float | None = None) -> float:
    """The time for `count` bytes of traffic over a working set, which by default is as large."""
    is_cached = (count if working_set is None else working_set) <= gpu.cache_mib * 2**20 / 2
    return count / (gpu.memory_gb_per_s * 1e9 * (CACHE_SPEEDUP if is_cached else 1))


def cache_seconds(count: float, gpu: Gpu) -> float:
    """The time for one processor to read `count` bytes from cache, while all the others do too."""
    return memory_seconds(count * gpu.processors, gpu, working_set=0)


def instruction_seconds(count: float, gpu: Gpu) -> float:
    return count / (gpu.vector_tflops * 1e12 / 2)


def matrix_flops_per_second(dtype: DType, gpu: Gpu) -> float:
    target = architecture(gpu.arch)
    rates = [x.rate for x in target.matrix_units if target.multiplies_as(dtype) in x.dtypes]
    return gpu.matrix_tflops * 1e12 * max(rates) if rates else gpu.vector_tflops * 1e12


def seconds(work: Work, gpu: Gpu) -> float:
    """The time of one launch: its fixed cost, plus the slower of its traffic and its arithmetic."""
    arithmetic = instruction_seconds(work.instructions, gpu)
    if work.matrix_dtype is not None:
        arithmetic += work.matrix_flops / matrix_flops_per_second(work.matrix_dtype, gpu)
    return launch_seconds(gpu) + max(memory_seconds(work.bytes, gpu), arithmetic)
