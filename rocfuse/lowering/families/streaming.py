"""A coarse model of the time of kernels that stream through memory, such as maps and reductions.

They wait for memory, or else for the latency of each thread's loads. The model only serves to leave
out configs that idle most of the GPU.
"""

from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.targets import cost
from rocfuse.targets.architectures import MOST_THREADS, architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.values import Values, substitute

THREADS = (64, 128, 256, 512, 1024)
_LOAD_SECONDS = 0.1e-6
_ROUND_SECONDS = 0.4e-6


def roofline_seconds(graph: KernelGraph, card: Gpu, values: Values) -> float:
    traffic = sum(tensor.bytes for tensor in (*graph.argument_types, *graph.result_types))
    return cost.seconds(cost.Work(bytes=substitute(traffic, values)), card)


def waves(threads: int, card: Gpu) -> int:
    return threads // architecture(card.arch).wave_size


def seconds(roofline: float, card: Gpu, workgroups: int, threads: int, loads: int) -> float:
    rounds = ceil_div(ceil_div(workgroups, card.compute_units) * threads, 2 * MOST_THREADS)
    latency = cost.launch_seconds(card) + rounds * (_ROUND_SECONDS + loads * _LOAD_SECONDS)
    return max(latency, roofline)
