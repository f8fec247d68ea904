"""Clean-ups, and the rewrites that reassociate. docs/reference/passes.md lists them all."""

from dataclasses import dataclass
from typing import ClassVar

from rocfuse.passes.rewrites import activations, arithmetic, batch_norm, layout, norms, scores
from rocfuse.passes.rewrites.attention import masks, operands, recognition
from rocfuse.passes.rewrites.driver import apply_rules
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph

EXACT = (*arithmetic.RULES, *layout.RULES)
_REASSOCIATING_FAMILIES = (batch_norm, norms, activations, scores, recognition, operands, masks)
REASSOCIATING = tuple(rule for family in _REASSOCIATING_FAMILIES for rule in family.RULES)


@dataclass(frozen=True)
class Simplify(GraphPass):
    """Remove dead, repeated and idle ops; fold batch norms; recognise norms, GELU and attention."""

    name: ClassVar[str] = "simplify"

    reassociate: bool = True
    """If false, only the rewrites that change no bit are run."""

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        apply_rules(graph, EXACT + REASSOCIATING if self.reassociate else EXACT)
