"""The networks that the transformers package defines. Its default configs are the sizes named."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AttentionInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.import_utils import is_tracing


class FirstOutput(nn.Module):
    """A transformers model as a function from its named inputs, in order, to one tensor."""

    def __init__(self, model: nn.Module, *names: str, **options: object) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def keep_attention_fused() -> None:
    """Spares PyTorch the masks whose keys are not contiguous, which take a slow path in f32.

    T5's position bias is one. transformers also builds one where none was given, if it finds that
    it is being traced or captured.
    """
    masking_utils.is_tracing = lambda mask=None: mask is not None and is_tracing(mask)
    AttentionInterface.register("sdpa", _attention)


def _attention(module: nn.Module, *tensors: Tensor | None, **options: Any) -> Any:
    *operands, mask = tensors
    if (bias := options.get("position_bias")) is not None:
        options["position_bias"] = bias.contiguous()
    mask = None if mask is None else mask.contiguous()
    return sdpa_attention_forward(module, *operands, mask, **options)


def convnext() -> nn.Module:
    """ConvNeXt-T."""
    config = transformers.ConvNextConfig(num_labels=1000)
    return FirstOutput(transformers.ConvNextForImageClassification(config), "pixel_values")


def swin() -> nn.Module:
    """Swin-T."""
    config = transformers.SwinConfig(num_labels=1000)
    return FirstOutput(transformers.SwinForImageClassification(config), "pixel_values")


def wav2vec2() -> nn.Module:
    """wav2vec2-base with its CTC head, and with its weight norm folded as for deployment."""
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config())
    positions = model.wav2vec2.encoder.pos_conv_embed.conv
    with torch.enable_grad():  # or the folded weight would not be a parameter
        parametrize.remove_parametrizations(positions, "weight")
    return FirstOutput(model, "input_values")


def t5() -> nn.Module:
    """T5-small: its encoder, its decoder and the logits."""
    model = transformers.T5ForConditionalGeneration(transformers.T5Config())
    return FirstOutput(model, "input_ids", "decoder_input_ids", use_cache=False)
