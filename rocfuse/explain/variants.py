"""A Program's symbols and variants, in words."""

from collections.abc import Iterator

from rocfuse.extents.symbolic import Condition
from rocfuse.runtime.formulas import Formulas
from rocfuse.runtime.template import Template


def symbol_rows(template: Template) -> list[tuple[object, ...]]:
    return [(x.name, x.least, x.typical, x.most) for x in template.symbols]


def variant_rows(template: Template) -> Iterator[tuple[str, str]]:
    """Each kernel and when it is launched. Dispatches with the same variants are listed once."""
    formulas = Formulas(template)
    choices = (
        tuple((x.launches[0].kernel, x.guard) for x in dispatch.variants if x.launches)
        for dispatch in template.dispatches
    )
    for variants in dict.fromkeys(choices):
        for number, (kernel, guard) in enumerate(variants if len(variants) > 1 else ()):
            conditions = " and ".join(str(Condition(formulas.expression(x))) for x in guard)
            words = ["else"] * (number > 0) + [f"if {conditions}"] * bool(guard)
            yield kernel, " ".join(words)
