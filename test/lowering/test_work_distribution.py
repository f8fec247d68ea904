import pytest
from support.checked import checked, relu, with_config
from support.graphs import graph

TILE = "contract:v1:mPerBlock=32,nPerBlock=32,kPerBlock=16,numWaves=2,numStages=2,"
MODES = {
    "persistent": "workgroups=4",
    "split": "splitKFactor=3",
    "deep split": "splitKFactor=19",
    "persistent split": "splitKFactor=3,workgroups=5",
    "split, second kernel": "splitKFactor=5,fixupKernel=1",
    "stream": "streamK=1,workgroups=4",
    "thin stream": "streamK=1,workgroups=57",
    "stream, second kernel": "streamK=1,workgroups=7,fixupKernel=1",
}


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90"])
@pytest.mark.parametrize("mode", MODES)
def test_modes(arch, mode):
    def body(b, x, w, bias):
        return relu(b, b.op("hip.add", b.op("hip.matmul", x, w), bias))

    module = graph(body, "70x296xf16", "296x40xf16", "40xf16")
    checked(with_config(module, TILE + MODES[mode], arch), arch)
