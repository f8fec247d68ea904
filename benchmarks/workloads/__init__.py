"""The workloads, each written once for rocfuse's builder and once for PyTorch.

Importing them needs neither MLIR nor PyTorch, since each machine may have only one of the two.
"""

from workloads import (
    architectures,
    attention,
    contractions,
    gradients,
    int4,
    int8,
    resnets,
    streaming,
    transformers,
)
from workloads.workload import Workload

__all__ = ["WORKLOADS", "Workload"]

_FAMILIES = (
    streaming,
    attention,
    contractions,
    gradients,
    int4,
    int8,
    resnets,
    transformers,
    architectures,
)
WORKLOADS = tuple(workload for family in _FAMILIES for workload in family.WORKLOADS)
