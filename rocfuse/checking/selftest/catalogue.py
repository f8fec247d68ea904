"""Every case of the selftest, by name."""

from collections.abc import Callable

from rocfuse.checking.selftest.recipe import Recipe
from rocfuse.checking.selftest.suites import (
    attention,
    contractions,
    decoders,
    distribution,
    edges,
    functions,
    layouts,
    networks,
    ops,
    packed,
    recurrences,
)
from rocfuse.targets.architectures import Architecture


def catalogue(target: Architecture) -> dict[str, Callable[[], Recipe]]:
    """The first part of a name, up to a slash, is the case's group."""
    return dict(
        (
            *ops.cases(),
            *functions.cases(),
            *edges.cases(),
            *layouts.cases(),
            *contractions.cases(target),
            *packed.cases(target),
            *distribution.cases(),
            *attention.cases(),
            *decoders.cases(),
            *recurrences.cases(),
            *networks.cases(),
        )
    )
