"""Odd perf configs: each is refused, or gives a kernel that matches the reference."""

import random
import re
from dataclasses import fields

import pytest
from support.fuzzing import SEEDS, damaged_text
from support.graphs import ARCHITECTURES, graph
from support.onnx_models import imported
from support.recurrences import layer

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.dialects import perf_config
from rocfuse.dialects.ops import attention
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.fuse import Fuse


def single(name, *types, **attributes):
    return lambda: graph(lambda b, *inputs: b.op(name, *inputs, **attributes), *types)


GRAPHS = {
    "elementwise": single("hip.add", "5x67xf16", "67xf16"),
    "transpose": single("hip.transpose", "70x66xf32", perm=(1, 0)),
    "reduction": single("rocfuse.softmax", "5x200xf32", axis=1),
    "contraction": single("hip.matmul", "40x72xf16", "72x36xf16"),
    "attention": single(attention.NAME, "1x2x20x32xf16", "1x2x70x32xf16", "1x2x70x32xf16", scale=1),
    "recurrence": lambda: imported(layer(steps=2, batch=3, hidden=24)[0]),
}
CONFIG = re.compile(r'(?<=perf_config = ")[^"]*')


def odd_config(config, chance):
    """With up to three keys changed, each within its own range."""
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    keys = [field for field in fields(config) if not field.metadata["key"].startswith("use")]
    for field in chance.choices(keys, k=chance.randint(1, 3)):
        legal = field.metadata["range"]
        likely = [n for n in (0, 1, 2, 3, 4, 5, 8, 16, 32, 48, 64, 128, legal[-1]) if n in legal]
        values[field.name] = chance.choice(likely)
    return type(config)(**values)


@SEEDS
def test_the_parser(seed):
    chance, outcomes = random.Random(seed), set()
    for _ in range(2000):
        kind = chance.choice(list(perf_config.kinds()))
        config = kind(**{key.name: chance.choice(key.metadata["range"]) for key in fields(kind)})
        try:
            config = perf_config.parse(damaged_text(str(config), chance))
        except rocfuse.Error:
            outcomes.add(False)
        else:
            outcomes.add(True)
            assert perf_config.parse(str(config)) == config
    assert outcomes == {False, True}


@SEEDS
@pytest.mark.parametrize("kind", GRAPHS)
def test_the_schedules(seed, kind):
    chance = random.Random(f"{seed} {kind}")
    module, arch = GRAPHS[kind](), chance.choice([*ARCHITECTURES, "sm_90"])
    Fuse(arch).run(module)
    AssignPerfConfig(arch).run(module)
    text = str(module)
    usual = CONFIG.findall(text)[-1]
    for _ in range(50):
        config = odd_config(perf_config.parse(usual), chance)
        try:
            program = rocfuse.compile(text.replace(usual, str(config)), arch)
        except rocfuse.Error as error:
            assert "code generation" not in error.message, f"{config} on {arch}"
            continue
        assert first_failure(check(program)) is None, f"{config} on {arch}"
        assert str(config) in {kernel.perf_config for kernel in program.manifest.kernels.values()}
        return
    pytest.fail("every config was refused")
