"""One Program for a random model agrees with onnxruntime over the whole ranges of its symbols.

To try other seeds than the suite's: `cd test && python -m support.onnxruntime_property FIRST LAST`.
"""

import random
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
from support.graphs import ARCHITECTURES
from support.onnx_models import function_of, imported, onnxruntime_session
from support.random_graphs import print_faults
from support.symbolic_models import ModelGrower, drawn

import rocfuse
from rocfuse.checking.reference.evaluator import expect
from rocfuse.lowering.codegen.jobs import Compiled
from rocfuse.lowering.lower import lower
from rocfuse.runtime.format.manifest import Resources
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import substitute

_DOCUMENTED_LIMIT = "can be 0 in too many ways"
_SEEDS_TO_A_BINARY = 100


def _lowered(kernel, fast, follow_up=False):
    module, facts = lower(kernel, fast=fast, follow_up=follow_up)
    second = _lowered(kernel, fast, follow_up=True) if facts.has_follow_up else None
    text = module.get_asm(print_generic_op_form=True)
    return Compiled(b"never loaded", Resources(0, 0, 0, 0), b"", facts, text, second)


@contextmanager
def _without_llvm():
    """It takes most of a compile's time, and the simulator runs the IR that comes before it."""

    def compile_all(kernels, fast, **_):
        return [_lowered(kernel, fast) for kernel in kernels]

    with (
        mock.patch("rocfuse.passes.infra.kernels.compile_all", compile_all),
        mock.patch("rocfuse.lowering.codegen.pool.warm_up"),
    ):
        yield


def _sizes(symbols, chance):
    """Both ends of all the ranges, the typical values, and mixtures of ends and values between."""
    points = [{s.name: getattr(s, at) for s in symbols} for at in ("least", "most", "typical")]
    for _ in range(2):
        choices = (
            (s.least, s.least + 1, s.most, *chance.choices(range(s.least, s.most), k=3))
            for s in symbols
        )
        points.append({s.name: chance.choice(values) for s, values in zip(symbols, choices)})
    return list({repr(values): values for values in points}.values())


def _far(actual, expected, rounding, slack=0):
    """Where two results differ by more than rounding and `slack`."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_near = abs(actual - expected) <= rounding * (abs(expected) + 0.05) + slack
    return ~(is_near | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def _differences(model, inputs, outputs, expected, rounding):
    for n, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            yield f"output {n} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
        elif _far(ours, theirs, rounding).any():
            # Cancellation can magnify rounding. The reference knows by how much.
            pinned = imported(model, {name: x.shape for name, x in inputs.items()})
            allowed = expect(function_of(pinned), list(inputs.values()), numerics="fast")[n]
            with np.errstate(invalid="ignore"):
                slack = allowed.high.astype(np.float64) - allowed.low
            if (wrong := _far(ours, theirs, rounding, slack)).any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                share = f"{wrong.sum()} of {wrong.size} differ"
                yield f"output {n} at {at} is {ours[at]}, not {theirs[at]} ({share})"


def options_of(seed, symbols):
    """Now and then a symbol is given no range, and gets what the model allows."""
    chance = random.Random(-seed)
    return {
        "arch": chance.choice(ARCHITECTURES),
        "fusion": chance.choice(["graph"] * 6 + ["chains", "none"]),
        "numerics": chance.choice(["exact"] * 6 + ["fast"]),
        "symbols": {
            s.name: (s.least, s.typical, s.most) for s in symbols if chance.random() < 0.95
        },
    }


def faults_of(seed):
    grower = ModelGrower(seed)
    model = grower.grow()
    symbols = symbols_in(*(n for x in grower.inputs for n in x.shape))
    options, session = options_of(seed, symbols), onnxruntime_session(model)
    try:
        with _without_llvm() if seed % _SEEDS_TO_A_BINARY else nullcontext():
            program = rocfuse.compile(model, cache=False, **options)
    except rocfuse.Error as error:
        if _DOCUMENTED_LIMIT in str(error):
            return
        raise
    rounding = 4e-3 if any(x.dtype == np.float16 for x in grower.made) else 2e-5
    for values in _sizes(symbols, grower.random):
        shapes = {x: [substitute(n, values) for n in x.shape] for x in grower.inputs}
        inputs = {x.name: drawn(shape, x.dtype, grower.generator) for x, shape in shapes.items()}
        outputs = program.run(inputs, device="sim")
        try:
            expected = session.run(None, inputs)
        except Exception:
            # Several of onnxruntime's kernels refuse empty tensors.
            if all(substitute(n, values) for x in grower.made for n in x.shape):
                raise
            continue
        for difference in _differences(model, inputs, outputs, expected, rounding):
            yield f"seed {seed} with {options} at {values}: {difference}"


if __name__ == "__main__":
    print_faults(faults_of)
