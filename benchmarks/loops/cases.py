"""The problems whose main loops are measured. Triton's interpreter imports this too."""

from dataclasses import dataclass
from typing import ClassVar, Literal

HEAD_SIZE = 128
BLOCK_SIZE = 32


@dataclass(frozen=True)
class Gemm:
    group: ClassVar[str] = "gemm"
    m: int
    n: int
    k: int
    right: Literal["weight", "nt", "nn"]
    """A constant, whose layout the compiler chooses, or an input that is n x k or k x n."""
    dtype: str = "f16"

    @property
    def name(self) -> str:
        return f"gemm_{self.right}_{self.m}x{self.n}x{self.k}_{self.dtype}"


@dataclass(frozen=True)
class Convolution:
    """3x3 and padded by one, on square channels-last images, with a bias and a ReLU.

    In 8 bits its padding is not zero, and it gives 8 bits again.
    """

    group: ClassVar[str] = "conv"
    batch: int
    side: int
    channels: int
    filters: int
    stride: int = 1
    dtype: str = "f16"

    @property
    def name(self) -> str:
        extents = f"{self.batch}x{self.side}x{self.channels}x{self.filters}"
        return f"conv_s{self.stride}_{extents}_{self.dtype}"


@dataclass(frozen=True)
class Attention:
    group: ClassVar[str] = "attention"
    heads: int
    length: int
    causal: bool
    dtype: str = "f16"

    @property
    def name(self) -> str:
        mask = "causal" if self.causal else "full"
        return f"attention_{mask}_{self.heads}x{self.length}_{self.dtype}"


@dataclass(frozen=True)
class Packed:
    """A product by 4-bit weights, in blocks of 32."""

    group: ClassVar[str] = "int4"
    dtype: ClassVar[str] = "f16"
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"int4_{self.m}x{self.n}x{self.k}"


Case = Gemm | Convolution | Attention | Packed


def is_quantized(case: Case) -> bool:
    return isinstance(case, Packed) or case.dtype not in ("f16", "bf16")


CASES: tuple[Case, ...] = (
    Gemm(4096, 4096, 4096, "weight"),
    Gemm(4096, 4096, 4096, "nt"),
    Gemm(4096, 4096, 4096, "nn"),
    Gemm(2048, 11008, 4096, "weight", "bf16"),
    Gemm(8192, 2048, 8192, "nt", "bf16"),
    Gemm(16384, 3072, 768, "nn", "bf16"),
    Gemm(3001, 5000, 4104, "nt"),
    Gemm(4096, 4096, 4096, "weight", "i8"),
    Gemm(3001, 5000, 4112, "nt", "i8"),
    Gemm(4096, 4096, 4096, "weight", "f8E4M3FN"),
    Packed(1, 8192, 28672),
    Packed(16, 8192, 28672),
    Packed(2048, 4096, 4096),
    Convolution(32, 56, 64, 64),
    Convolution(32, 28, 128, 128),
    Convolution(32, 56, 128, 128, stride=2),
    Convolution(64, 14, 256, 256, dtype="bf16"),
    Convolution(128, 14, 512, 512, stride=2),
    Convolution(32, 28, 128, 128, dtype="i8"),
    Convolution(64, 14, 256, 256, dtype="i8"),
    Attention(32, 4096, causal=True),
    Attention(32, 4096, causal=False),
    Attention(16, 8192, causal=True, dtype="bf16"),
    Attention(64, 2048, causal=False, dtype="bf16"),
)
