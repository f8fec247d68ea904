"""Compiling for NVIDIA as for most gfx targets, which stage their operands through registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import rocfuse


@contextmanager
def through_registers() -> Iterator[None]:
    """Every candidate for a default gets `useAsyncCopy=0`, and the search is otherwise the same."""
    from rocfuse.lowering.families.attention import defaults as attention_defaults
    from rocfuse.lowering.families.gemm import defaults as gemm_defaults

    tiles, ruled = gemm_defaults._tile_configs, attention_defaults.ruled_config
    with (
        patch.object(gemm_defaults, "_tile_configs", partial(tiles, copies=0)),
        patch.object(gemm_defaults, "patch_tiles", partial(gemm_defaults.patch_tiles, copies=0)),
        patch.object(
            attention_defaults, "ruled_config", lambda *x: replace(ruled(*x), async_copy=0)
        ),
        patch.object(gemm_defaults, "_best", cache(gemm_defaults._best.__wrapped__)),
        # The cache would give back a Program that was compiled with copies.
        patch("rocfuse.compile", partial(rocfuse.compile, cache=False)),
    ):
        yield
