import random
import re
from dataclasses import fields

import pytest

from rocfuse import Error
from rocfuse.dialects.perf_config import (
    AttentionConfig,
    ElementwiseConfig,
    GemmConfig,
    kinds,
    parse,
)


def random_config(rng):
    kind = rng.choice(list(kinds()))
    return kind(**{field.name: rng.choice(field.metadata["range"]) for field in fields(kind)})


def test_hip_ep_s_defaults():
    assert str(ElementwiseConfig()) == "elem:v1:256,1,4,1,0"
    assert str(parse("gemm:")).startswith(
        "gemm:mPerBlock=32,nPerBlock=32,kPerBlock=16,kpack=1,numCTAs=1,numWaves=4,"
        "matrixInstrNonkdim=0,splitKFactor=1,numStages=1,wavesPerEU=0,gridGroupSize=0,"
        "useAsyncCopy=-1,"
    )


def test_both_spellings_of_gemm():
    wanted = GemmConfig(64, 128, 32, kpack=2, waves=8, instruction_size=16, stages=2, group=4)
    assert parse("gemm:v1:64,128,32,2,1,8,16,1,2,0,4") == wanted
    assert parse("gemm:numWaves=8, mPerBlock = 64") == GemmConfig(m=64, waves=8)


@pytest.mark.parametrize(
    ("version", "switches", "keyed"),
    [
        (2, "0,-1,1,-1,0,4", ""),
        (3, "0,-1,1,-1,0", ""),
        (4, "0,-1,1,-1,0,0", ",useReductionLayout=0"),
        (5, "0,-1,1,-1,0,-1,1", ",useOptimizeEpilogue=1"),
    ],
)
def test_later_positional_forms_add_switches(version, switches, keyed):
    wanted = f"gemm:mPerBlock=64,useAsyncCopy=0,useInThreadTranspose=1,useBufferAtomics=0{keyed}"
    assert parse(f"gemm:v{version}:64,32,16,1,1,4,0,1,1,0,0,{switches}") == parse(wanted)


def test_attention_has_hip_ep_s_spellings_and_its_own():
    assert str(parse("attn:")).startswith("attn:mPerBlockG0=32,nPerBlockG0=32,nPerBlockG1=0,kPer")
    assert parse("attn:v1:64,128,16,1,1,8,0,1,1,0,0") == AttentionConfig(64, 128, waves=8)
    assert parse("attn:v6:64,32,16,32,1,1,4,0,1,1,0,0" + ",-1" * 7) == parse(
        "attn:mPerBlockG0=64,nPerBlockG1=16,kPerBlock=32"
    )
    assert str(AttentionConfig(m=64, fast_exp2=0)) == "attention:v1:mPerBlockG0=64,fastExp2=0"


def test_the_newest_key_is_printed_only_when_set():
    assert "Bf16x3" not in str(parse("gemm:useBf16x3ForF32=-1"))
    assert str(parse("gemm:useBf16x3ForF32=0")).endswith(",useBf16x3ForF32=0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it must start with elem:v1:"),
        ("elem:v2:256,1,4,1,0", "it must start with"),
        ("elem:v1:256,1,4,1", "it needs 5 values, not 4"),
        ("elem:v1:0,1,4,1,0", "tileSize must be from 1 to 1048576, not 0"),
        ("elem:v1:256,2,4,1,0", "numCTAs must be 1, not 2"),
        ("elem:v1:2_56,1,4,1,0", "'2_56' is not an integer"),
        ("elem:v1:" + "9" * 5000 + ",1,4,1,0", "is not an integer"),
        ("gemm:v3:64,32,16,1,1,4,0,1,1,0,0", "it needs 16 values, not 11"),
        ("gemm:mPerBlock", "'mPerBlock' is not key=value"),
        ("gemm:m=4", "unknown key 'm'; known: mPerBlock"),
        ("gemm:kpack=1,kpack=2", "kpack is given twice"),
        ("reduce:v1:vector=4", "it needs lanes"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_config_is_refused_with_its_cause(text, cause):
    with pytest.raises(Error, match=f"bad perf_config .*{re.escape(cause)}"):
        parse(text)


def test_every_config_survives_printing():
    rng = random.Random(0)
    for config in (random_config(rng) for _ in range(500)):
        assert parse(str(config)) == config


def test_damaged_text_gives_a_config_or_an_error():
    rng, refused = random.Random(0), 0
    debris = ["", *":,=-+ \n\0\x1c0179ex.\u0663\u00b2", "v1:", "gemm:", "9" * 30]
    for _ in range(3000):
        text = str(random_config(rng))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(debris) + text[at + rng.choice([0, 0, 1, 9]) :]
        try:
            config = parse(text)
        except Error:
            refused += 1
        else:
            assert parse(str(config)) == config
    assert 0 < refused < 3000
