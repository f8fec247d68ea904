"""AMD's target IDs, which name a processor and the settings of its features."""

import re
from typing import NamedTuple

from rocfuse.support.errors import Error

_FEATURES = ("sramecc", "xnack")
"""Code objects are built to run with either setting of each, so neither changes a Program."""
_TRIPLE = re.compile(r"amdgcn-amd-amdhsa(--|-unknown-|:)(?=gfx)")
"""Matches the triple as `rocminfo` and LLVM end it, and as rocMLIR does."""


class TargetId(NamedTuple):
    processor: str
    features: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "TargetId":
        """This checks nothing, since a driver may report a GPU that rocfuse does not know."""
        triple = _TRIPLE.match(text)
        processor, *features = text[triple.end() if triple else 0 :].split(":")
        return TargetId(processor, tuple(features))

    def require_known_features(self) -> None:
        seen = set()
        for feature in self.features:
            name = feature[:-1] if feature.endswith(("+", "-")) else feature
            where = f"feature '{name}' of architecture '{self.processor}'"
            if not self.processor.startswith("gfx"):
                raise Error(f"architecture '{self.processor}' takes no features after a ':'")
            if name not in _FEATURES:
                raise Error(f"unknown {where}; known: {', '.join(_FEATURES)}")
            if name == feature:
                raise Error(f"{where} must end in + or -")
            if name in seen:
                raise Error(f"{where} is given twice")
            seen.add(name)
