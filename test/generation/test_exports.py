"""Real exports against onnxruntime. See test/frontends/test_language_models.py to make them."""

import numpy as np
import onnx
import pytest
from support.language_models import EXPORTS, greedy_steps, with_norms_apart
from support.model_folders import greedy_tokens

import rocfuse
from rocfuse.generation import Generator

pytestmark = pytest.mark.large
exports = pytest.mark.parametrize("path", EXPORTS, ids=lambda x: "-".join(x.parts[-3:-1]))


@exports
def test_it_gives_onnxruntimes_tokens_in_few_launches(path):
    generator = Generator(path.parent, "gfx1151", "sim")
    generation = generator.generate("The capital of France is", 4, raw=True).finish()
    prompt, program = generation.prompt_tokens, generator.program
    assert generation.tokens == greedy_tokens(with_norms_apart(onnx.load(path)), program, prompt, 4)

    past = min(512, generator.context - 1)
    launches, moved = generator.cost_of_a_token(past)
    caches = sum(x.at({"past": past}).bytes for x in program.state.types.values())
    print(generation.text, launches, moved, program.report()["weight_bytes"], caches)
    assert moved <= 1.1 * (program.report()["weight_bytes"] + caches)
    if path.parent.name in ("llama", "smollm2"):
        assert launches <= 5 * len(program.state.types) // 2 + 7


@exports
def test_a_padded_batch_keeps_its_cache_as_state(path):
    model = with_norms_apart(onnx.load(path))
    if "sliding" in str(model.graph.input) or len(model.graph.input) > 16:
        pytest.skip("a sliding cache takes no padding, and a small model shows as much as a large")
    caches = [x.name for x in model.graph.input if x.name.startswith("past")]
    state = {x.replace("past_key_values", "present"): x for x in caches}
    program = rocfuse.compile(path, "gfx1151", state=state)
    types = program.inputs | program.state.types
    for feed, (wanted, *_) in greedy_steps(model, types, [[504, 3575, 282], [1780]], 3):
        is_token = feed["attention_mask"][:, -wanted.shape[1] :] == 1
        [found] = program.run({name: feed[name] for name in program.inputs}, "sim")
        np.testing.assert_array_equal(found[is_token].argmax(-1), wanted[is_token].argmax(-1))
