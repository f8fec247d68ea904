"""A kernel's configs in the order to try them. A smaller space is a prefix of a larger one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from rocfuse.dialects.perf_config import (
    AttentionConfig,
    Config,
    ElementwiseConfig,
    GemmConfig,
    ReductionConfig,
    TransposeConfig,
)
from rocfuse.errors import Error
from rocfuse.lowering import gemm_model
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.passes.assign_perf_config import require_suitable, splitting_key
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Product
from rocfuse.tuning.spaces import attention, contraction, streaming

_SLOWEST = 1.6
"""A config that is modelled to be this much slower than the best is not worth building."""
_VARIED = 48
"""This many come first, chosen for being unlike each other as well as for their modelled time."""
_MODEL_ERROR = 0.1
_CONTENDERS = 2000
_LIKENESS_PENALTY = 0.12


def ordered(
    graph: KernelGraph, default: Config, card: Product, plain_abi: bool
) -> Iterator[tuple[Config, float]]:
    """The default and then every other legal config, each with its modelled seconds."""
    modelled = dict(_space(graph, default, card))
    yield default, modelled.get(default) or _default_seconds(graph, default, card)
    if plain_abi:
        modelled = {x: time for x, time in modelled.items() if not splitting_key(x)}
    limit = _SLOWEST * min(modelled.values(), default=0)
    hopeful = {x: time for x, time in modelled.items() if time <= limit and x != default}
    for config in _varied_first(hopeful, default):
        with suppress(Error):
            require_suitable(config, graph, architecture(card.arch), plain_abi)
            yield config, modelled[config]


def modelled_gains(configs: Sequence[tuple[Config, float]]) -> list[tuple[Config, float]]:
    """The first, which is the default, and then those that the model clearly prefers, best first.

    Only the model of tiled products is fine enough to overrule a default.
    """
    (default, seconds), *others = configs
    limit = seconds * (1 - _MODEL_ERROR) if isinstance(default, GemmConfig) else 0
    return [configs[0], *sorted((x for x in others if x[1] < limit), key=lambda x: x[1])]


def _space(graph: KernelGraph, default: Config, card: Product) -> Iterable[tuple[Config, float]]:
    if not all(tensor.size for tensor in (*graph.argument_types, *graph.result_types)):
        return ()
    match default:
        case GemmConfig() if graph.product is not None:
            return contraction.space(graph.product, default, card)
        case AttentionConfig() if graph.product is not None:
            return attention.space(graph.product, default, card)
        case ReductionConfig():
            return streaming.reduction_space(graph, card)
        case TransposeConfig():
            return streaming.transpose_space(graph, card)
        case ElementwiseConfig():
            return streaming.elementwise_space(graph, card)
    return ()


def _default_seconds(graph: KernelGraph, default: Config, card: Product) -> float:
    if isinstance(default, GemmConfig) and graph.product is not None:
        return gemm_model.modelled_seconds(graph.product, default, card)
    if isinstance(default, AttentionConfig) and graph.product is not None:
        return attention.modelled_seconds(graph.product, default, card)
    return streaming.roofline_seconds(graph, card)


def _varied_first(modelled: Mapping[Config, float], default: Config) -> Iterator[Config]:
    """The model errs alike on like configs, so each choice handicaps those that resemble it."""
    ranked = sorted(modelled, key=modelled.__getitem__)
    scores = {config: modelled[config] for config in ranked[:_CONTENDERS]}
    last, taken = default, set[Config]()
    while scores and len(taken) < _VARIED:
        for config in scores:
            scores[config] *= 1 + _LIKENESS_PENALTY * _likeness(config, last)
        last = min(scores, key=scores.__getitem__)
        del scores[last]
        taken.add(last)
        yield last
    yield from (config for config in ranked if config not in taken)


def _likeness(a: Config, b: Config) -> float:
    """It halves with each key that differs. The first two, which shape the work, count double."""
    differs = [x != y for x, y in zip(vars(a).values(), vars(b).values())]
    return 0.5 ** (sum(differs) + any(differs[:2]))
