"""A PyTorch model under `torch.compile`: on the GPU if there is one, or else on the simulator."""

import logging

import torch

logging.basicConfig(format="%(message)s")
logging.getLogger("rocfuse.torch").setLevel(logging.INFO)

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
x = torch.randn(2, 16, 64, device=device)

options = {"device": "sim"} if device == "cpu" else {}
compiled = torch.compile(model, backend="rocfuse", options=options)
with torch.no_grad():
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
print("The results agree with PyTorch's.")
