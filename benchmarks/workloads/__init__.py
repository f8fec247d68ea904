"""The workloads, each written once for rocfuse's builder and once for PyTorch.

Importing them needs neither MLIR nor PyTorch, since each machine may have only one of the two.
"""

from workloads import contractions, resnets, streaming
from workloads.workload import Workload

__all__ = ["WORKLOADS", "Workload"]

WORKLOADS = (*streaming.WORKLOADS, *contractions.WORKLOADS, *resnets.WORKLOADS)
