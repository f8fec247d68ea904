"""Well-known architectures as PyTorch modules, at their published sizes and without their weights.

Each is written as it is deployed, with its batch norms already folded into its convolutions.
"""

import torch
from torch import nn

from networks.detectors import TextDetector, Yolo
from networks.hugging_face import convnext, swin, t5, wav2vec2
from networks.image_to_image import Edsr, UNet, VaeDecoder
from networks.recognisers import TextRecogniser, efficientnet, resnet3d

_BUILDERS = {
    "convnext": convnext,
    "efficientnet": efficientnet,
    "ocr_detector": TextDetector,
    "ocr_recogniser": TextRecogniser,
    "resnet3d": resnet3d,
    "super_resolution": Edsr,
    "swin": swin,
    "t5": t5,
    "unet": UNet,
    "vae_decoder": VaeDecoder,
    "wav2vec2": wav2vec2,
    "yolo": Yolo,
}


def build(name: str) -> nn.Module:
    """No parameter is all zeros or ones, so an exporter can neither drop nor merge it."""
    torch.manual_seed(0)
    module = _BUILDERS[name]().eval().requires_grad_(False)
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.1 * torch.randn_like(parameter)
    return module
