"""Clean-ups, and the rewrites that reassociate. docs/reference/passes.md lists them all."""

from dataclasses import dataclass

from rocfuse.passes.rewrites import (
    activations,
    arithmetic,
    channels,
    gradients,
    layout,
    norms,
    quantization,
    splats,
    stems,
    upsampling,
)
from rocfuse.passes.rewrites.attention import factors, masks, operands, recognition, scores
from rocfuse.passes.rewrites.attention.widening import multiply_scores_narrow
from rocfuse.passes.rewrites.driver import apply_rules, rules_in
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph

EXACT = rules_in(arithmetic, layout, splats, stems)
REASSOCIATING = rules_in(
    quantization,
    norms,
    activations,
    scores,
    factors,
    recognition,
    operands,
    masks,
    gradients,
    upsampling,
    channels,
)


@dataclass(frozen=True)
class Simplify(GraphPass):
    """Remove dead, repeated and idle ops; fold batch norms; recognise norms, GELU and attention."""

    name = "simplify"

    reassociate: bool = True
    """If false, only the rewrites that change no bit are run."""
    before_f16: bool = False
    """If true, f32 ops may yet be narrowed to f16, so no activation is made larger."""

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        rules = EXACT + REASSOCIATING if self.reassociate else EXACT
        if self.before_f16:
            rules = [x for x in rules if x is not factors.factor_into_any_queries]
        apply_rules(graph, rules)
        if self.reassociate and multiply_scores_narrow(graph):
            apply_rules(graph, EXACT)
