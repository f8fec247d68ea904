"""The record of a kernel family, which is all that the rest of the compiler knows of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, Generic, TypeVar

from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families import streaming
from rocfuse.lowering.variants.sizes import at_large
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.values import Values, substitute

C = TypeVar("C", bound=Config)


class Family(ABC, Generic[C]):
    """The family that accepts a kernel gives it its default config and its variants.

    The family that owns the kernel's config then schedules and tunes it. These two can differ: a
    matrix-vector product is accepted as a GEMM, but its default is a reduction's config.
    """

    configs: ClassVar[tuple[type[Config], ...]]
    refusal: ClassVar[str | None] = None
    """The error for another family's config, or None if such a config may run its kernels."""
    has_aligned_variants: ClassVar[bool] = True
    """Whether it gains from knowing that a dynamic row length is a multiple of a vector."""
    model_error: ClassVar[float] = 1.0
    """The share of the default's time that `seconds` must save to overrule it without a GPU."""

    @abstractmethod
    def accepts(self, graph: KernelGraph) -> bool: ...

    @abstractmethod
    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        """Choose for the symbols' typical values. With `plain_abi` there is no workspace."""

    @abstractmethod
    def schedule(self, graph: KernelGraph, config: C, target: Architecture, fast: bool) -> Schedule:
        """Raise Error if the config does not suit the kernel, which must not depend on `fast`."""

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        """List the sizes that get a default of their own, smallest first, in terms of `values`."""
        largest = max(graph.result_types, key=lambda tensor: tensor.typical.size)
        return [at_large(substitute(largest.size, values))]

    def leaner(self, graph: KernelGraph, config: C, target: Architecture) -> Config | None:
        """Give a config with the same bits and fewer registers, for a default that spills."""
        return None

    def with_waves(
        self, graph: KernelGraph, config: C, waves: int, target: Architecture
    ) -> Config | None:
        """Give a config for a phase of a persistent kernel, with the same bits. It may not suit.

        It has at most so many waves, and more than before if its tiles were tiny.
        """
        return None

    def space(
        self, graph: KernelGraph, default: C, card: Gpu, values: Values
    ) -> Iterable[tuple[C, float]]:
        """Give the configs to tune among, each with its modelled seconds. Some may not suit."""
        return ()

    def seconds(self, graph: KernelGraph, config: C, card: Gpu, values: Values) -> float:
        """Model the time of a default that is not in the space."""
        return streaming.roofline_seconds(graph, card, values)
