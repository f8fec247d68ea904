"""`rocfuse.compile`. The cache is asked first, so nothing here imports MLIR or ONNX."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rocfuse.driver import program_cache
from rocfuse.driver.options import Options
from rocfuse.frontends.model import Model, open_model
from rocfuse.lowering.codegen import pool
from rocfuse.runtime.program import Program
from rocfuse.runtime.weights import Weights
from rocfuse.storage.cache import Cache
from rocfuse.storage.lookups import Answers
from rocfuse.support import files
from rocfuse.support.errors import Error, memory_errors
from rocfuse.support.imports import has_mlir, require_mlir
from rocfuse.support.progress import Progress, logged, silent

if TYPE_CHECKING:
    from rocfuse.frontends.host_ops import Pointwise

log = logging.getLogger("rocfuse")


def compile(
    source: object,
    arch: str = "gfx942",
    fusion: str | None = None,
    numerics: str = "exact",
    shapes: Mapping[str, Sequence[int]] | None = None,
    symbols: Mapping[str, Sequence[int]] | None = None,
    dtype: str | None = None,
    *,
    values: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    plan: str | os.PathLike[str] | None = None,
    ops: Sequence["Pointwise"] = (),
    recurrence: str = "auto",
    cache: bool = True,
) -> Program:
    """Compile a model: a path to `.mlir` or `.onnx`, MLIR text, an MLIR module or a ModelProto.

    Args:
        arch: a gfx name, with or without the features that `rocminfo` prints; `sm_80` or `sm_90`.
        fusion: `graph`, `chains`, `none`, or `persistent` for graph's kernels in one launch. Under
            exact numerics all give the same bits. By default `graph`, unless `tune` chose.
        numerics: `exact`, or `fast` to let fused ops keep f32 and approximate division.
        shapes: shapes that pin the open extents of inputs, by name.
        symbols: `(least, typical, most)` for extents that stay open, by name. One Program runs at
            every value in range, and is fastest near the typical one.
        dtype: `f16` or `bf16`, to compute in. Inputs and outputs keep their types.
        values: numbers or arrays that pin inputs, by name. The Program does not take those inputs.
        state: for each output that stays on the GPU, the input that it is in the next run.
        plan: a file from `rocfuse explain --save-plan`, whose groups replace the planner's.
        ops: rows for a host's own pointwise ops; see docs/guide/embedding.md.
        recurrence: `fused` makes each LSTM, GRU and RNN one launch, or fails; `per-step` launches
            each step; `auto` chooses.
        cache: False to neither read nor write the cache of kernels and Programs.
    """
    options = Options.of(
        arch, fusion, numerics, shapes, symbols, dtype, plan, ops, recurrence, values, state
    )
    return compile_with(source, options, cache, logged(log.info))


@memory_errors()
@files.guarding()
def compile_with(
    source: object, options: Options, cache: bool = True, progress: Progress = silent
) -> Program:
    model = open_model(source)
    if options.plan is not None:
        files.protect(options.plan, "plan")  # a hit in the cache does not parse it
    if not _is_on(cache):
        return _build(model, options, None, progress)[0]
    with Cache() as entries:
        key = program_cache.model_key(model, options)
        if key and (found := program_cache.find(entries, key, model)):
            return found
        program, tuning = _build(model, options, entries, progress)
        if key and key == program_cache.model_key(model, options):  # the plan is still the same
            program_cache.keep(entries, key, program, tuning, model)
        return program


@memory_errors()
def compile_keyed(
    key: str,
    make_source: Callable[[], object],
    weights: Weights | None,
    *,
    cache: bool = True,
    **arguments: Any,
) -> Program:
    """Compile for a front end that needs a compiler even to write its source down.

    `key` must decide all of the source but the values of its named weights, and `make_source` is
    called only on a miss. The Program is bound to `weights`. `arguments` are those of `compile`.
    """
    options, weights = Options.of(**arguments), weights or {}
    with Cache() as entries:
        # The caller's key cannot vouch for a plan file.
        is_keyed = _is_on(cache) and options.plan is None
        entry = program_cache.callers_key(key, options)
        if is_keyed and (found := program_cache.find(entries, entry, None)):
            try:
                return found.bind(weights)
            except Error:
                # Other values may be compiled into its kernels, which only compiling can cure.
                if not has_mlir():
                    raise
        require_mlir("compiling")
        model = open_model(make_source())
        program, tuning = _build(model, options, entries if cache else None, logged(log.info))
        if is_keyed:
            program_cache.keep(entries, entry, program, tuning, None)
        return program.bind(weights)


def _is_on(cache: object) -> bool:
    if not isinstance(cache, bool):
        raise Error(f"cache must be True or False, not {cache!r}")
    return cache


def _build(
    model: Model, options: Options, cache: Cache | None, progress: Progress
) -> tuple[Program, Answers]:
    if has_mlir():
        pool.warm_up(1)
    progress("Reading the model", 0, 0)
    require_mlir("compiling")
    from rocfuse.driver import pipeline

    return pipeline.build(model, options, cache, progress)
