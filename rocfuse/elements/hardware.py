"""The few approximate f32 instructions that both vendors have, and what accuracy is asked for."""

from dataclasses import dataclass

import numpy as np

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.value import Value, intrinsic
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType

_INSTRUCTIONS = {
    "exp2": {"rocdl": "rocdl.exp2", "nvvm": "llvm.nvvm.ex2.approx.ftz.f32"},
    "log2": {"rocdl": "rocdl.log", "nvvm": "llvm.nvvm.lg2.approx.ftz.f"},
    "reciprocal": {"rocdl": "rocdl.rcp", "nvvm": "llvm.nvvm.rcp.approx.ftz.f"},
    "rsqrt": {"rocdl": "rocdl.rsq", "nvvm": "llvm.nvvm.rsqrt.approx.ftz.f"},
    "sqrt": {"rocdl": "math.sqrt", "nvvm": "llvm.nvvm.sqrt.rn.f"},
    "to_i32": {"rocdl": "llvm.fptosi.sat", "nvvm": "llvm.nvvm.f2i.rz.ftz"},
}
"""The f32 instructions, by dialect. Each is an op, or an LLVM intrinsic that has no op."""


@dataclass(frozen=True)
class Hardware:
    """What scalar code is written for. The four approximations flush subnormals, in and out."""

    architecture: Architecture
    result: DType
    """The type that the op's result is rounded to; 16 bits allow cheaper formulas."""
    fast: bool = False

    def exp2(self, x: Value) -> Value:
        return self._per_element("exp2", x)

    def log2(self, x: Value) -> Value:
        return self._per_element("log2", x)

    def reciprocal(self, x: Value) -> Value:
        return self._per_element("reciprocal", x)

    def rsqrt(self, x: Value) -> Value:
        return self._per_element("rsqrt", x)

    def sqrt(self, x: Value) -> Value:
        """The correctly rounded root, even of subnormals. NVIDIA's f32 `math.sqrt` is not."""
        return x.apply("math.sqrt") if x.dtype == DType.F64 else self._per_element("sqrt", x)

    def saturated(self, x: Value) -> Value:
        """An f32 as an i32 in the range of the result's type, in two instructions. NaN gives 0."""
        name = _INSTRUCTIONS["to_i32"][self.architecture.dialect]
        limits, source = np.iinfo(self.result.numpy), mlir.defining_op(x.ssa)
        if not self.architecture.is_amd and source and source.name == "math.roundeven":
            # NVIDIA rounds and converts on a slow unit, which can do both at once.
            name, x = "llvm.nvvm.f2i.rn", Value(source.operands[0], x.dtype, x.lanes)
        whole = Value.join([intrinsic(name, element, to=DType.I32) for element in x.elements()])
        return whole.maximum(limits.min).minimum(limits.max)

    def of_byte(self, x: Value) -> Value:
        """A byte as an f32, at the full rate. NVIDIA has that only for a 32-bit source."""
        if self.architecture.is_amd:
            return convert(x, DType.F32)
        words = convert(x, DType.I32).elements()
        return Value.join([intrinsic("llvm.nvvm.i2f.rz", word, to=DType.F32) for word in words])

    def _per_element(self, function: str, x: Value) -> Value:
        name = _INSTRUCTIONS[function][self.architecture.dialect]
        call = intrinsic if name.startswith("llvm.") else lambda name, x: x.apply(name)
        return Value.join([call(name, element) for element in x.elements()])
