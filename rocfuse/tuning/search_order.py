"""A kernel's configs in the order to try them. A smaller space is a prefix of a larger one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.registry import owner_of, schedule_for
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.values import Values, substitute

_SLOWEST = 1.6
"""A config that is modelled to be this much slower than the best is not worth building."""
_VARIED = 48
"""This many candidates come first, chosen for variety as well as for modelled time."""
_CONTENDERS = 2000
_LIKENESS_PENALTY = 0.12
_MODEST_WORKSPACE = 64 * 2**20


def ordered(
    graph: KernelGraph,
    default: Config,
    card: Gpu,
    plain_abi: bool,
    values: Values,
    extremes: Sequence[Values],
) -> Iterator[tuple[Config, float]]:
    """The default and then every other legal config, each with its modelled seconds at `values`.

    A config is legal for all values of the symbols. At `extremes` it needs no undue workspace.
    """
    family, product = owner_of(default), graph.product
    is_empty = (product and product.work == 0) or all(x.size == 0 for x in graph.result_types)
    modelled = {} if is_empty else dict(family.space(graph, default, card, values))
    yield default, modelled.get(default) or family.seconds(graph, default, card, values)
    if plain_abi:
        modelled = {x: time for x, time in modelled.items() if not x.workspace_key}
    if not modelled:
        return
    target = architecture(card.arch)
    room = _room(graph, schedule_for(graph, default, target), extremes)

    @cache
    def suits(config: Config) -> bool:
        try:
            needed = _workspace(schedule_for(graph, config, target, plain_abi))
        except Error:
            return False
        return all(substitute(needed, there) <= most for there, most in zip(extremes, room))

    best = next(filter(suits, sorted(modelled, key=modelled.__getitem__)), None)
    limit = 0 if best is None else _SLOWEST * modelled[best]
    hopeful = {x: time for x, time in modelled.items() if time <= limit and x != default}
    for config in filter(suits, _varied_first(hopeful, default)):
        yield config, modelled[config]


def _workspace(schedule: Schedule) -> int:
    return schedule.workspace.partials.bytes if schedule.workspace.partials else 0


def _room(graph: KernelGraph, default: Schedule, extremes: Sequence[Values]) -> list[int]:
    """Limit the workspace at each extreme, so partial sums neither fill the GPU nor overflow."""
    tensors = sum(tensor.bytes for tensor in (*graph.argument_types, *graph.result_types))
    allowed = _MODEST_WORKSPACE, tensors, 2 * _workspace(default)
    return [max(substitute(size, values) for size in allowed) for values in extremes]


def modelled_gains(configs: Sequence[tuple[Config, float]]) -> list[tuple[Config, float]]:
    """Keep the default, which is first, and those that the model clearly prefers, best first."""
    (default, seconds), *others = configs
    limit = seconds * (1 - owner_of(default).model_error)
    return [configs[0], *sorted((x for x in others if x[1] < limit), key=lambda x: x[1])]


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
    """Likeness halves with each key that differs, and once more if one of the first two does."""
    differs = [x != y for x, y in zip(vars(a).values(), vars(b).values())]
    return 0.5 ** (sum(differs) + any(differs[:2]))
