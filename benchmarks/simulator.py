"""How fast the simulator runs a hand-written GEMM. Run it with `PYTHONPATH=test`."""

import time

import numpy as np
from support.simulated_kernels import gemm_ir

from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.types.datatypes import DType


def gmacs_per_second(unit: str, m: int, n: int, k: int) -> float:
    dtype = DType("f32" if unit == "fma" else unit).numpy
    a, b = (np.random.default_rng(0).standard_normal((rows, k)).astype(dtype) for rows in (m, n))
    c = np.zeros((m, n), np.float32)
    gemm = SimulatedKernel(gemm_ir(n, k, unit))
    seconds = []
    for _ in range(3):
        start = time.process_time()
        gemm.launch([m * n // 64**2], [256], [a, b, c], [2])
        seconds.append(time.process_time() - start)
    return m * n * k / min(seconds) / 1e9


if __name__ == "__main__":
    for unit in "fma", "f32", "f16", "bf16":
        for shape in (1024, 512, 512), (64, 512, 2048):
            print(f"{unit:5} {shape!s:17} {gmacs_per_second(unit, *shape):.2f} GMAC/s")
