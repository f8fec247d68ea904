"""A Program's symbols and variants, in words."""

import math
from collections import Counter
from collections.abc import Iterator

from rocfuse.runtime.format.manifest import Kernel, Manifest
from rocfuse.runtime.format.template import Template
from rocfuse.runtime.shapes.formulas import ShapeExpressions
from rocfuse.types.extents.symbolic import Condition


def symbol_rows(template: Template) -> list[tuple[object, ...]]:
    return [(x.name, x.least, x.typical, x.most) for x in template.symbols]


def variant_rows(template: Template) -> Iterator[tuple[str, str]]:
    """Each kernel and when it is launched. Dispatches with the same variants are listed once."""
    formulas = ShapeExpressions(template)
    choices = (
        tuple((x.launches[0].kernel, x.guard) for x in dispatch.variants if x.launches)
        for dispatch in template.dispatches
    )
    for variants in dict.fromkeys(choices):
        for number, (kernel, guard) in enumerate(variants if len(variants) > 1 else ()):
            conditions = " and ".join(str(Condition(formulas.expression(x))) for x in guard)
            words = ["else"] * (number > 0) + [f"if {conditions}"] * bool(guard)
            yield kernel, " ".join(words)


def launch_rows(manifest: Manifest) -> Iterator[tuple[Kernel, int, int, int]]:
    """Yield (kernel, count, workgroups, bytes) for each set of equal launches."""
    alike = Counter(
        (x.kernel, math.prod(x.grid), x.bytes_read + x.bytes_written) for x in manifest.launches
    )
    for (kernel, workgroups, moved), count in alike.items():
        yield manifest.kernels[kernel], count, workgroups, moved
