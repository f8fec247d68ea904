"""What the real torch-mlir emits, against PyTorch. Needs `pip install torch-mlir torchvision`."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import rocfuse

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def fx():
    return pytest.importorskip("torch_mlir.fx")


def test_resnet_18_and_a_transformer_block(fx, capsys):
    pytest.importorskip("torchvision")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "from_torch_mlir.py"))
    assert capsys.readouterr().out.count("differs from PyTorch by") == 2


IMAGE, TOKENS = (2, 8, 10, 10), (2, 6, 16)
ATTENTION = "nn.functional.scaled_dot_product_attention"
# A layer or a function of x, the shape of x, and an op that has to be found in it.
LAYERS = [
    ("nn.LayerNorm(16)", TOKENS, "hip.layer_norm"),
    ("nn.LayerNorm([10, 10])", IMAGE, "hip.layer_norm"),
    ("nn.RMSNorm(16, eps=1e-6)", TOKENS, "hip.rms_norm"),
    ("nn.InstanceNorm2d(8, affine=True)", IMAGE, "hip.layer_norm"),
    ("nn.GroupNorm(2, 8)", IMAGE, "hip.reduce_mean"),
    ("nn.BatchNorm1d(6)", TOKENS, "hip.batch_norm"),
    ("nn.Softmax(-1)", TOKENS, "hip.miopen.softmax"),
    ("nn.LogSoftmax(1)", TOKENS, "hip.log"),
    ("nn.GELU()", TOKENS, "hip.gelu"),
    ("nn.GELU('tanh')", TOKENS, "hip.gelu"),
    ("nn.Hardswish()", TOKENS, "hip.mul"),
    ("nn.Sequential(nn.Linear(16, 9), nn.ReLU6(), nn.Linear(9, 4, False))", TOKENS, "hip.matmul"),
    ("nn.Sequential(nn.Conv2d(8, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU())", IMAGE, "hip.conv"),
    ("nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)", IMAGE, "hip.conv"),
    ("nn.Conv2d(8, 16, 3, stride=2, groups=8)", IMAGE, "hip.conv"),
    ("nn.Conv1d(6, 4, 3)", TOKENS, "hip.conv"),
    ("nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)", IMAGE, "hip.conv_transpose"),
    ("nn.MaxPool2d(3, 2, 1)", IMAGE, "hip.pool"),
    ("nn.AvgPool2d(3, 2, 1)", IMAGE, "hip.pool"),
    ("nn.AdaptiveAvgPool2d(1)", IMAGE, "hip.reduce_mean"),
    ("nn.Upsample(scale_factor=2, mode='bilinear')", IMAGE, "hip.gather"),
    (f"lambda x: {ATTENTION}(x, x.cos(), x.sin())", IMAGE, "rocfuse.attention"),
    (f"lambda x: {ATTENTION}(x, x.cos(), x.sin(), is_causal=True)", IMAGE, "rocfuse.attention"),
    ("lambda x: x.cumsum(1)", TOKENS, "hip.add"),
    ("lambda x: (x * 4).int()", TOKENS, "hip.cast"),
    ("lambda x: x.argmax(1)", TOKENS, "rocfuse.argmax"),
    ("lambda x: x[:, ::2].flip(2)", TOKENS, "hip.slice"),
    ("lambda x: x.slice_scatter(x[:, :2] * 2, 1, 1, 3)", TOKENS, "hip.where"),
]


def model_of(source):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = eval(source, {"nn": torch.nn})

        def forward(self, x):
            return self.layer(x)

    torch.manual_seed(0)
    model = Model().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return model


def assert_agrees(program, model, x, wanted):
    expected = model(x).detach().numpy()
    tolerance = (4e-3 if x.itemsize == 2 else 1e-5) * np.abs(expected).max()
    np.testing.assert_allclose(program.run([x.numpy()], device="sim")[0], expected, atol=tolerance)
    ops = {op for kernel in program.report()["kernels"].values() for op in kernel["ops"]}
    assert wanted in ops or (wanted, "hip.gemm" in ops) == ("hip.matmul", True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("source", "shape", "wanted"), LAYERS, ids=[row[0] for row in LAYERS])
def test_a_layer(fx, source, shape, wanted, dtype):
    import torch

    model, x = model_of(source), torch.randn(shape).to(getattr(torch, dtype))
    module = fx.export_and_import(model.to(x.dtype), x, output_type="tosa")
    assert_agrees(rocfuse.compile(module), model, x, wanted)


CONV_NET = "nn.Sequential(nn.Conv2d(8, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU())"
# The same, and the axis that is open. torch-mlir itself fails on most of the other layers.
OPEN_LAYERS = [
    ("nn.RMSNorm(16, eps=1e-6)", TOKENS, "hip.rms_norm", 1),
    ("nn.BatchNorm1d(6)", TOKENS, "hip.batch_norm", 0),
    ("nn.Softmax(1)", TOKENS, "rocfuse.softmax", 1),
    ("nn.GELU()", TOKENS, "hip.gelu", 0),
    ("nn.Sequential(nn.Linear(16, 9), nn.ReLU6(), nn.Linear(9, 4))", (2, 16), "hip.matmul", 0),
    (CONV_NET, IMAGE, "hip.conv", 0),
    (CONV_NET, IMAGE, "hip.conv", 2),
    ("nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)", IMAGE, "hip.conv", 0),
    ("nn.Conv2d(8, 16, 3, stride=2, groups=8)", IMAGE, "hip.conv", 0),
    ("nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)", IMAGE, "hip.conv_transpose", 0),
    ("nn.MaxPool2d(3, 2, 1)", IMAGE, "hip.pool", 0),
    ("nn.AvgPool2d(3, 2, 1)", IMAGE, "hip.pool", 0),
    ("nn.AdaptiveAvgPool2d(1)", IMAGE, "hip.reduce_mean", 0),
    ("lambda x: x.view(-1, 6, 2, 8).transpose(1, 2)", TOKENS, "hip.transpose", 0),
    ("lambda x: x.argmax(1)", TOKENS, "rocfuse.argmax", 1),
]


@pytest.mark.parametrize(("source", "shape", "wanted", "axis"), OPEN_LAYERS)
def test_a_layer_with_an_open_axis(fx, source, shape, wanted, axis):
    import torch

    model, axes = model_of(source), {"x": {axis: torch.export.Dim.DYNAMIC}}
    module = fx.export_and_import(
        model, torch.randn(shape), output_type="tosa", dynamic_shapes=axes
    )
    program = rocfuse.compile(module)
    for extent in (3, 8):
        assert_agrees(
            program, model, torch.randn(*shape[:axis], extent, *shape[axis + 1 :]), wanted
        )
