"""A large product in int8 that is scaled to f16, and the same product in f16."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rocfuse.types.datatypes import DType
from workloads.layers import on_both_sides
from workloads.workload import Contest, Workload

_SCALE = 2.0**-14


def _ours(builder: Any, x: Any, w: Any) -> Any:
    sums = builder.cast(builder.op("rocfuse.quantized_matmul", x, w, transB=1), DType.F32)
    return builder.cast(builder.op("hip.mul", sums, builder.scalar(_SCALE, DType.F32)), DType.F16)


def _theirs(torch: Any, x: Any, w: Any) -> Any:
    return (torch._int_mm(x, w.T) * _SCALE).half()


@dataclass(frozen=True)
class _OfBytes(Workload):
    def contest(self, torch: Any, folder: Path) -> Contest:
        """The bytes use their whole range, since small ones would draw less power."""
        x, w = (
            (torch.randn(tensor.shape, device="cuda") * 32).clamp(-128, 127).to(torch.int8)
            for tensor in (*self.inputs, *self.weights.values())
        )
        truth = x.double() @ w.double().T * _SCALE
        return Contest([x], {"w0": w.cpu()}, partial(self.theirs, torch), [x, w], truth)


_I8, _F16 = "4096x4096xi8", "4096x4096xf16"
_IN_F16 = on_both_sides(lambda layers, x, w: layers.matmul(x, w, transposed=True))
WORKLOADS = (
    _OfBytes("product_4096_int8", "int8", "x@w.T*scale", _I8, _ours, _theirs, _I8),
    Workload("product_4096_f16", "int8", "x@w.T", _F16, *_IN_F16, _F16),
)
