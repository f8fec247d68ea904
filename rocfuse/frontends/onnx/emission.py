"""The name under which `passes/expand_attention.py` imports `vocabulary.emission`."""

from rocfuse.frontends.vocabulary.emission import emit

__all__ = ["emit"]
