"""Products by packed weights, in each of their schedules and with loops that go round."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.op_cases import Case, module_of
from rocfuse.checking.selftest.packed_variants import product
from rocfuse.checking.selftest.recipe import Named, Recipe, checked
from rocfuse.dialects.ops.packed import MATMUL
from rocfuse.dialects.perf_config import Config, DirectConfig, GemmConfig, PackedVectorConfig
from rocfuse.lowering.families.few_rows.direct import has_direct_path
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType

_FORMS = {DType.F16: (4, 32, "packed"), DType.BF16: (8, 64, "float bias")}
"""The bits, the block size and the optional inputs that each type is tried with."""


def cases(target: Architecture) -> Iterator[Named]:
    for dtype, form in _FORMS.items():
        schedules: dict[str, tuple[Config, tuple[int, int, int]]] = {
            "vector": (PackedVectorConfig(8, rows=4, waves=1), (1, 20, 600)),
            "wide-team": (PackedVectorConfig(2 * target.wave_size, 4, waves=2), (1, 8, 2100)),
            "tiled": (GemmConfig(32, 64, 64, waves=2, stages=2), (40, 72, 300)),
        }
        if has_direct_path(dtype, target):
            schedules["direct"] = DirectConfig(16, 16, waves=2), (5, 20, 600)
        for name, (config, sizes) in schedules.items():
            yield f"matmul/packed/{name}/{dtype}", partial(_recipe, dtype, config, *sizes, *form)


def _recipe(dtype: DType, config: Config, *call: Any) -> Recipe:
    inputs, attributes = product(Data(dtype, 0), *call)
    module, arrays, _ = module_of([Case(MATMUL, tuple(inputs), attributes)])
    return checked(module, arrays, gemm_config=str(config))
