"""Compile ResNet-18 and a transformer block from torch-mlir's TOSA, and compare with PyTorch.

Needs `pip install torch-mlir torch torchvision`.
"""

import numpy as np
import torch
import torchvision
from torch_mlir import fx

import rocfuse

torch.manual_seed(0)
resnet = torchvision.models.resnet18()
for _ in range(3):  # in place of trained weights, give the batch norms some statistics
    resnet(torch.randn(4, 3, 64, 64))
block = torch.nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)

for name, model, x in (
    ("ResNet-18", resnet.eval(), torch.randn(1, 3, 224, 224)),
    ("transformer block", block.eval(), torch.randn(2, 64, 256)),
):
    module = fx.export_and_import(model, x, output_type="tosa")
    program = rocfuse.compile(module, arch="gfx942")
    [y] = program.run([x.numpy()], device="sim")  # device="hip" on the GPU itself
    expected = model(x).detach().numpy()
    error = np.abs(y - expected).max() / np.abs(expected).max()
    launches = len(program.report()["launches"])
    print(f"{name}: {launches} launches; differs from PyTorch by {error:.1e} of the largest output")
    assert error < 1e-4
