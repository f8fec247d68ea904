"""hip-ep's attention ops with symbolic extents give what their static forms do."""

import numpy as np
import pytest
from support.graphs import main_graph
from support.rewriting import Outcome, assert_close, sample
from support.symbolic import pinned, symbol, typed

from rocfuse import mlir
from rocfuse.checking.reference.evaluator import data_arguments, evaluate
from rocfuse.dialects.syntax.reader import parse
from rocfuse.mlir import ir
from rocfuse.passes.expand import ExpandAttention
from rocfuse.passes.simplify import Simplify

B, N, PAST = symbol("b", 2), symbol("n", 4, least=1, most=8), symbol("past", 5)
TOKENS, SHARED = "b, n, 16: f32", "b, n, 8: f32"


def cache(heads, length):
    return [f"b, {heads}, {length}, 4: f32"] * 2


def module_of(name, inputs, results, attributes):
    def spelled(tensors):
        return [str(mlir.tensor_type(typed(x, B, N, PAST))) for x in tensors]

    with mlir.new_context() as context, ir.Location.unknown():
        ins, outs = spelled(inputs), spelled(results)
    arguments, destinations = (
        [f"%{c}{n}" for n in range(len(x))] for c, x in zip("xd", (ins, outs))
    )
    returned = ", ".join(outs)
    text = f"""
    func.func @main_graph(%ctx: !hip.context, {", ".join(map(": ".join, zip(arguments, ins)))})
        -> ({returned}) {{
      {" ".join(f"{name} = rocfuse.empty : {x}" for name, x in zip(destinations, outs))}
      %r:3 = {name}(%ctx) ins({", ".join(arguments)} : {", ".join(ins)})
          outs({", ".join(destinations)} : {returned}) {{{attributes}}} : {returned}
      return %r#0, %r#1, %r#2 : {returned}
    }}"""
    return parse(text, "attention.mlir", context)


MHA = "hip.multi_head_attention", "num_heads = 4, unidirectional = 1"
GQA = "hip.gqa", "num_heads = 4, kv_num_heads = 2"
LENGTHS = ["b: i32", ": i32"]
CASES = {
    "a growing cache": (MHA, [TOKENS] * 3 + cache(4, "past"), cache(4, "past + n")),
    "padding": (MHA, [*[TOKENS] * 3, "b, n: i32"], cache(4, "n")),
    "a prompt": (GQA, [TOKENS, SHARED, SHARED, *LENGTHS], cache(2, "n")),
    "grouped": (GQA, [TOKENS, SHARED, SHARED, *cache(2, "past"), *LENGTHS], cache(2, "past + n")),
    "a fixed cache": (GQA, [TOKENS, SHARED, SHARED, *cache(2, 12), *LENGTHS], cache(2, 12)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_expansion_is_right_at_several_values(case):
    (name, attributes), inputs, present = CASES[case]
    original = module_of(name, inputs, [TOKENS, *present], attributes)
    module = pinned(original, {})
    ExpandAttention().run(module)
    Simplify().run(module)
    [attention] = Outcome(module, [], []).views("attention")
    assert attention["causal"]
    rng = np.random.default_rng(0)
    for b, n, past in ((2, 3, 4), (1, 1, 0), (3, 1, 2), (0, 2, 1)):
        before, after = (pinned(x, {"b": b, "n": n, "past": past}) for x in (original, module))
        arrays = [sample(mlir.type_of(x), rng) for x in data_arguments(main_graph(before))]
        arrays = [x % (past + n) if x.dtype == np.int32 else x for x in arrays]
        for old, new in zip(*(evaluate(main_graph(x), arrays) for x in (before, after))):
            assert_close(new, old, 1e-6)
