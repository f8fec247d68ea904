"""The cases of benchmarks/large_tensors.py, on a GPU that has the memory for them."""

import runpy
from pathlib import Path

import pytest

from rocfuse import Error
from rocfuse.runtime.gpu.devices import open_driver

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "large_tensors.py"))


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch", reason="needs torch, to check against")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU that torch can use")
    return torch


@pytest.fixture(scope="module")
def arch(torch):
    try:
        return open_driver("hip" if torch.version.hip else "cuda").arch
    except Error as problem:
        pytest.skip(f"needs a GPU: {problem}")


@pytest.mark.parametrize("case", BENCHMARK["CASES"], ids=lambda case: case.name)
def test_every_element_is_right(torch, arch, case):
    torch.cuda.empty_cache()
    with case.compile(arch) as program:
        needed, (free, _) = BENCHMARK["bytes_needed"](program), torch.cuda.mem_get_info()
        if needed > free:
            pytest.skip(f"needs {needed / 2**30:.1f} GiB, and the GPU has {free / 2**30:.1f} free")
        assert {kernel.index_bits for kernel in program.manifest.kernels.values()} == {64}
        assert BENCHMARK["count_wrong"](torch, case, program) == 0
