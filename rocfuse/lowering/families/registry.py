"""The list of kernel families, and the lookups in it."""

from typing import Any

from rocfuse.dialects import dispatch
from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.attention.family import AttentionFamily
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.few_rows.family import FewRowsFamily
from rocfuse.lowering.families.gemm.family import GemmFamily
from rocfuse.lowering.families.map.family import MapFamily
from rocfuse.lowering.families.ordered.family import OrderedFamily
from rocfuse.lowering.families.recurrence.family import RecurrenceFamily
from rocfuse.lowering.families.reduction.family import ReductionFamily
from rocfuse.lowering.families.window.family import WindowFamily
from rocfuse.lowering.families.window.normed_family import NormedWindowFamily
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture

FAMILIES: tuple[Family[Any], ...] = (
    OrderedFamily(),
    RecurrenceFamily(),
    AttentionFamily(),
    FewRowsFamily(),
    NormedWindowFamily(),
    WindowFamily(),
    GemmFamily(),
    ReductionFamily(),
    MapFamily(),
)
"""A kernel belongs to the first that accepts it. The last accepts every kernel."""

UNSUITED = "the perf_config does not suit the kernel: "


def family_of(graph: KernelGraph) -> Family[Any]:
    return next(family for family in FAMILIES if family.accepts(graph))


def owner_of(config: Config) -> Family[Any]:
    return next(family for family in FAMILIES if isinstance(config, family.configs))


def default_config(graph: KernelGraph, target: Architecture, plain_abi: bool = False) -> Config:
    config = family_of(graph).default(graph, target, plain_abi)
    _require_abi(config, plain_abi)
    return config


def schedule_for(
    graph: KernelGraph,
    config: Config,
    target: Architecture,
    plain_abi: bool = False,
    *,
    fast: bool = False,
) -> Schedule:
    """Raise Error if the config does not suit the kernel, which does not depend on `fast`."""
    _require_abi(config, plain_abi)
    try:
        family, owner = family_of(graph), owner_of(config)
        if family.refusal and family is not owner:
            raise Error(family.refusal)
        return owner.schedule(graph, config, target, fast)
    except Error as error:
        raise Error(UNSUITED + error.message, error.where) from None


def _require_abi(config: Config, plain_abi: bool) -> None:
    if plain_abi and (key := config.workspace_key):
        raise Error(f"{key} needs a workspace, which '{dispatch.HIP_EP_DISPATCH}' does not have")
