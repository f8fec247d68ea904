"""The two forms that the outliner can give its kernels: hip-ep's and rocfuse's own."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.definition import Kind
from rocfuse.mlir import ir
from rocfuse.passes.fusion.graph import FusionNode
from rocfuse.passes.fusion.kernel import FusedKernel
from rocfuse.targets.architectures import architecture

_MOST_OPS_IN_A_NAME = 4
_LIGHT = (Kind.POINTWISE, Kind.VIEW, Kind.SOURCE)


class Convention(ABC):
    """How one module's kernels are named, placed and called."""

    dispatch_op: ClassVar[str]
    several_outputs: ClassVar[bool]
    keeps_destinations: ClassVar[bool]
    """If false, every op and every dispatch gets a fresh `tensor.empty`."""
    takes_rank_0: ClassVar[bool]
    """If false, a rank-0 input is passed as `tensor<1xT>`."""

    def __init__(self, module: ir.Operation, arch: str) -> None:
        self.arch = architecture(arch).name
        self._body = mlir.body_of(module)
        self._taken = _symbols_in(module)
        self._numbers = itertools.count()

    @abstractmethod
    def clones(self, producer: FusionNode) -> bool:
        """Whether a kernel has its own copy of an input's producer, in place of an argument."""

    @abstractmethod
    def declare(
        self, kernels: Sequence[FusedKernel], caller: ir.Operation
    ) -> Iterator[tuple[FusedKernel, str, ir.InsertionPoint]]:
        """Yield each kernel's name and place as it is to be made. `kernels` are in launch order."""

    def _new_symbol(self, stem: str) -> str:
        return next(name for n in self._numbers if (name := f"{stem}{n}") not in self._taken)


class HipEpConvention(Convention):
    dispatch_op = dispatch.HIP_EP_DISPATCH
    several_outputs = False
    keeps_destinations = True
    takes_rank_0 = False

    def clones(self, producer: FusionNode) -> bool:
        if producer.name != "hip.constant" or "value" not in producer.operation.attributes:
            return False
        return mlir.type_of(producer.results[0]).rank == 0

    def declare(
        self, kernels: Sequence[FusedKernel], caller: ir.Operation
    ) -> Iterator[tuple[FusedKernel, str, ir.InsertionPoint]]:
        for kernel in sorted(kernels, key=lambda kernel: kernel.number):
            yield kernel, self._new_symbol("rocMlir"), ir.InsertionPoint.at_block_begin(self._body)


class NativeConvention(Convention):
    dispatch_op = dispatch.DISPATCH
    several_outputs = True
    keeps_destinations = False
    takes_rank_0 = True

    def clones(self, producer: FusionNode) -> bool:
        return producer.is_literal

    def declare(
        self, kernels: Sequence[FusedKernel], caller: ir.Operation
    ) -> Iterator[tuple[FusedKernel, str, ir.InsertionPoint]]:
        for kernel in kernels:
            yield kernel, self._new_symbol(f"{_summary(kernel)}_"), ir.InsertionPoint(caller)


def _summary(kernel: FusedKernel) -> str:
    """The names of a kernel's main ops, in order: `conv_add_max`."""
    kinds = {
        node.name.rpartition(".")[2]: node.op.kind
        for node in kernel.members
        if node.op and not node.is_reshape
    }
    by_weight = sorted(kinds, key=lambda name: kinds[name] in _LIGHT)
    return "_".join(name for name in kinds if name in by_weight[:_MOST_OPS_IN_A_NAME]) or "copy"


def _symbols_in(module: ir.Operation) -> set[str]:
    """This includes the names of compiled kernels, which live on in their dispatches alone."""
    symbols = set()
    for op in mlir.ops_within(module):
        attributes = op.attributes
        if "sym_name" in attributes and isinstance(attributes["sym_name"], ir.StringAttr):
            symbols.add(dispatch.symbol(op))
        elif "kernel" in attributes and dispatch.is_dispatch(op):
            symbols.add(dispatch.callee(op))
    return symbols
