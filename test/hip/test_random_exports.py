"""Random ONNX models with symbols: each export gives Python's bits, or fails where Python does."""

import os
from contextlib import suppress

import pytest
from support.exported_gpu import hip_process, recorded
from support.exports import Failure, build
from support.onnxruntime_property import options_of
from support.symbolic_models import ModelGrower, drawn

import rocfuse
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import substitute

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif("ROCFUSE_TEST_HIP" not in os.environ, reason="needs ROCFUSE_TEST_HIP"),
]


def runs_of(grower, symbols):
    """At the ends of the ranges and past them, and with axes of 1 that may be broadcast."""
    chance = grower.random
    for share_of_ones in 0, 0, 0, 0, 0.3, 0.3:
        values = {x.name: chance.choice((x.least, x.typical, x.most, x.most + 1)) for x in symbols}
        arrays = {}
        for x in grower.inputs:
            ones = [symbols_in(n) and chance.random() < share_of_ones for n in x.shape]
            shape = [1 if one else substitute(n, values) for n, one in zip(x.shape, ones)]
            arrays[x.name] = drawn(shape, x.dtype, grower.generator)
        yield arrays


def test_random_models(stub, tmp_path):
    programs, runs, outcomes = {}, {}, []
    for seed in range(30):
        model = (grower := ModelGrower(seed)).grow()
        symbols = symbols_in(*(n for x in grower.inputs for n in x.shape))
        with suppress(rocfuse.Error):  # other tests see to it that these are documented limits
            options = options_of(seed, symbols) | {"arch": "gfx942"}
            programs[f"m{seed}"] = rocfuse.compile(model, **options)
            runs[f"m{seed}"] = list(runs_of(grower, symbols))
    with hip_process(stub, build(programs, tmp_path)) as c:
        for name, program in programs.items():
            with c.session(name) as session:
                for arrays in runs[name]:
                    run = recorded(program, inputs := [arrays[x] for x in program.inputs])
                    outcomes.append(run.error is None)
                    for _ in range(3 if run.error is None else 0):
                        c.assert_gave(run, c.repeats(run, session, inputs))
                    if run.error is not None:
                        with pytest.raises(Failure, match=r"^BAD_(SHAPE|DATA)"):
                            c.repeats(run, session, inputs, len(program.outputs))
    assert outcomes.count(True) > 60 and outcomes.count(False) > 20
