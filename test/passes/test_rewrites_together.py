"""The passes in a row on random graphs, and the computations in their FileCheck tests."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from support.graphs import main_graph
from support.rewriting import check, rewrite, sample

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import data_arguments
from rocfuse.dialects.syntax.reader import parse
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.split_rows import SplitRows
from rocfuse.types.datatypes import DType

pytestmark = pytest.mark.sweep

STEPS = [
    lambda o, x, y: o.add(x, y),
    lambda o, x, y: o.mul(x, o.tanh(y)),
    lambda o, x, y: o.mul(x, 1),
    lambda o, x, y: o.div(x, 2),
    lambda o, x, y: o.add(x, o.weight("4xf32")),
    lambda o, x, y: o.max(x, np.zeros((4, 4), np.float32)),
    lambda o, x, y: o.where(np.array(False), x, y),
    lambda o, x, y: o.transpose(x, (1, 0)),
    lambda o, x, y: o.reshape(o.transpose(o.reshape(x, (2, 1, 8)), (1, 0, 2)), (4, 4)),
    lambda o, x, y: o.concat([o.slice(x, 0, 0, 1), o.gather(y, [1, 2, 3])], 0),
    lambda o, x, y: o.expand(o.reduce_mean(x, [1]), (4, 4)),
    lambda o, x, y: o.cast(o.cast(x, DType.F64), DType.F32),
    lambda o, x, y: o.softmax(x),
    lambda o, x, y: o.div(o.exp(o.tanh(x)), o.reduce_sum(o.exp(o.tanh(x)), [0])),
    lambda o, x, y: o.div(x, o.sqrt(o.add(o.reduce_mean(o.mul(x, x), [1]), 0.5))),
    lambda o, x, y: o.matmul(o.tanh(x), y),
    lambda o, x, y: o.matmul(*(o.matmul(x, o.div(o.weight("4x4xf32"), 4)) for _ in range(2))),
    lambda o, x, y: o.gemm(x, o.div(o.weight("4x4xf32"), 2), o.weight("4xf32")),
    lambda o, x, y: o.neg(o.weight("4x4xf32")),
]

PIPELINES = {
    "exact": ([Simplify(reassociate=False), PackWeights()], 0),
    "f32": ([Simplify(), MergeSiblings(), SplitRows(), Simplify(), PackWeights()], 1e-5),
    "f16": ([Simplify(), MergeSiblings(), Narrow(), Simplify(), PackWeights()], 3e-2),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(pipeline, seed):
    def body(o, *inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(25):
            values.append(rng.choice(STEPS)(o, rng.choice(values[-4:]), rng.choice(values)))
        return o.concat([*values[-3:], inputs[0]], 0), rng.choice(inputs)

    passes, tolerance = PIPELINES[pipeline]
    rewrite(passes, body, "4x4xf32", "4x4xf32", tolerance=tolerance)


FILECHECK_TESTS = {
    "simplify": (Simplify(reassociate=False), 0),
    "simplify-reassociate": (Simplify(), 2e-3),
    "narrow": (Narrow(), 1e-2),
    "merge-siblings": (MergeSiblings(), 1e-6),
    "split-rows": (SplitRows(), 1e-3),
    "pack-weights": (PackWeights(), 0),
}


@pytest.mark.parametrize("name", FILECHECK_TESTS)
def test_filecheck_inputs_keep_their_results(name):
    each, tolerance = FILECHECK_TESTS[name]
    path = Path(__file__).parents[1] / "lit" / "passes" / f"{name}.mlir"
    rng = np.random.default_rng(0)
    for chunk in re.split("^// -----$", path.read_text(), flags=re.MULTILINE):
        module = parse(chunk, path.name, mlir.new_context())
        inputs = [sample(mlir.type_of(x), rng) for x in data_arguments(main_graph(module))]
        check([each], module, inputs, tolerance)
