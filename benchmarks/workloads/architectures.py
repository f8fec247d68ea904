"""Twelve unlike architectures at batch 1, which show where the defaults fall off a cliff."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workloads.exported import Exported

_VOCABULARY = 32_000


@dataclass(frozen=True)
class Architecture(Exported):
    name: str
    """The name of its module in `networks`."""
    shapes: tuple[tuple[int, ...], ...]
    takes_tokens: bool = False
    group: str = "architectures"
    precision = "deep float16"

    def inputs(self) -> dict[str, Any]:
        random = np.random.default_rng(0)
        return {
            f"input{number}": random.integers(0, _VOCABULARY, shape)
            if self.takes_tokens
            else random.standard_normal(shape, np.float32)
            for number, shape in enumerate(self.shapes)
        }

    def original(self) -> tuple[Any, Any]:
        return self.rebuilt(None), None

    def rebuilt(self, config: Any) -> Any:
        import networks

        return networks.build(self.name)

    def seed(self, torch: Any, matrix: Any) -> None:
        """It keeps its own random values, whose scale T5 needs in place of scaling its scores."""

    def call(self, module: Any, *inputs: Any) -> Any:
        return module(*inputs)


_IMAGE, _LARGE_IMAGE = ((1, 3, 224, 224),), ((1, 3, 640, 640),)

WORKLOADS = (
    Architecture("convnext", _IMAGE),
    Architecture("swin", _IMAGE),
    Architecture("yolo", _LARGE_IMAGE),
    Architecture("unet", ((1, 3, 256, 256),)),
    Architecture("vae_decoder", ((1, 4, 64, 64),)),
    Architecture("ocr_detector", _LARGE_IMAGE),
    Architecture("wav2vec2", ((1, 80_000),)),
    Architecture("resnet3d", ((1, 3, 16, 112, 112),)),
    # No default was chosen by looking at these, so they show how far the defaults carry.
    Architecture("efficientnet", _IMAGE, group="held_out"),
    Architecture("ocr_recogniser", ((1, 3, 48, 320),), group="held_out"),
    Architecture("super_resolution", ((1, 3, 128, 128),), group="held_out"),
    Architecture("t5", ((1, 128), (1, 128)), takes_tokens=True, group="held_out"),
)
