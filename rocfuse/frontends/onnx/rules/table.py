"""Every rule, by op type. Outside ONNX's own domain the key is `domain.OpType`."""

from types import MappingProxyType

from rocfuse.frontends.onnx.node import Rule
from rocfuse.frontends.onnx.rules import (
    attention,
    branches,
    contractions,
    contrib,
    fused,
    indexing,
    layout,
    loops,
    norms,
    packed_weights,
    pointwise,
    pools,
    quantization,
    quantized_contrib,
    quantized_products,
    random,
    recurrences,
    reductions,
    resampling,
    roi_align,
    selection,
    sequences,
    signals,
    values,
    windows,
)

_FAMILIES = (
    pointwise,
    values,
    layout,
    indexing,
    selection,
    reductions,
    norms,
    contractions,
    attention,
    recurrences,
    windows,
    pools,
    resampling,
    roi_align,
    signals,
    random,
    quantization,
    quantized_contrib,
    quantized_products,
    branches,
    loops,
    sequences,
    packed_weights,
    contrib,
    fused,
)

RULES = MappingProxyType(
    {
        op_type: rule if isinstance(rule, Rule) else Rule(rule)
        for family in _FAMILIES
        for op_type, rule in family.RULES.items()
    }
)

EXPANDED_IN_F32 = frozenset({"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"})
"""Standard functions whose bodies would overflow, or lose digits, in a 16-bit float."""
