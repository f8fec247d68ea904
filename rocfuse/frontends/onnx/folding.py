"""The name under which `passes/rewrites/attention/diagonals.py` imports `vocabulary.folding`."""

from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS, compact, fold

__all__ = ["MOST_ELEMENTS", "compact", "fold"]
