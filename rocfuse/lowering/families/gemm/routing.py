"""Whether a product is tiled, summed as a reduction, or left to each thread of a map."""

from rocfuse.dialects.perf_config import Config
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.kernel_graph import LONGEST_SERIAL_ROW
from rocfuse.lowering.families.gemm.defaults import gemm_config
from rocfuse.lowering.families.reduction.defaults import matrix_vector_config
from rocfuse.targets.architectures import Architecture
from rocfuse.types.extents.symbolic import possibly, surely

_LONGEST_DOT = 2**15
_SHORTEST_DOT = 4
"""A short row that is widened, as in a squeeze-excite block, would leave its tiles nearly empty."""


def is_worth_tiling(product: MatmulShape) -> bool:
    """A depthwise convolution shares nothing between filters, so each thread sums its own."""
    is_thin = surely(product.n < 4) and surely(product.k <= 512)
    is_depthwise = not product.scores and possibly(product.batch > 1) and is_thin
    return not is_depthwise and 0 not in (product.batch, product.m, product.n, product.k)


def is_matrix_vector(product: MatmulShape) -> bool:
    """Whether one side is a vector, unless its sums are so few and long that K must be split."""
    sums = product.batch * product.m * product.n
    is_widening = sums == product.n and _SHORTEST_DOT <= product.k <= product.n // 2
    return (
        1 in (product.m, product.n)
        and (product.k > LONGEST_SERIAL_ROW or is_widening)
        and (product.k <= _LONGEST_DOT or sums >= 256)
    )


def product_config(product: MatmulShape, target: Architecture, plain_abi: bool = False) -> Config:
    product = product.typical
    if is_matrix_vector(product) and not plain_abi:
        return matrix_vector_config(product, target)
    return gemm_config(product, target, may_split=not plain_abi)
