"""Download the benchmark models from Hugging Face and export them to ONNX.

    python benchmarks/export_models.py FOLDER [MODEL ...] [--exporter dynamo|torchscript]

Needs torch, transformers, onnxscript and, for ResNet-18, timm. rocfuse itself needs none of them.
"""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

IMAGE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Export:
    load: Callable[[], torch.nn.Module]
    input: str
    example: torch.Tensor
    output: str
    exporter: str


class FirstOutput(torch.nn.Module):
    """A transformers model as a function from one tensor to one tensor."""

    def __init__(self, model: torch.nn.Module, **options: object) -> None:
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


def resnet18() -> torch.nn.Module:
    import timm

    return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)


def classifier(name: str) -> torch.nn.Module:
    from transformers import AutoModelForImageClassification

    return FirstOutput(AutoModelForImageClassification.from_pretrained(name))


def distilgpt2() -> torch.nn.Module:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return FirstOutput(model, use_cache=False)


def whisper_encoder() -> torch.nn.Module:
    from transformers import WhisperModel

    return FirstOutput(WhisperModel.from_pretrained("openai/whisper-tiny").encoder)


EXPORTS = {
    "resnet18": Export(resnet18, "input", torch.zeros(IMAGE), "logits", "torchscript"),
    "resnet50": Export(
        lambda: classifier("microsoft/resnet-50"),
        "pixel_values",
        torch.zeros(IMAGE),
        "logits",
        "dynamo",
    ),
    "vit": Export(
        lambda: classifier("google/vit-base-patch16-224"),
        "pixel_values",
        torch.zeros(IMAGE),
        "logits",
        "torchscript",
    ),
    "distilgpt2": Export(
        distilgpt2, "input_ids", torch.zeros(1, 128, dtype=torch.int64), "logits", "dynamo"
    ),
    "whisper_encoder": Export(
        whisper_encoder, "input_features", torch.zeros(1, 80, 3000), "last_hidden_state", "dynamo"
    ),
}

READY_MADE = {"minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}
"""MiniLM's extents are symbolic: compile it with its three inputs pinned to 1x128."""


def export(name: str, path: Path, exporter: str | None) -> None:
    if name in READY_MADE:
        shutil.copyfile(hf_hub_download(*READY_MADE[name]), path)
        return
    recipe = EXPORTS[name]
    torch.onnx.export(
        recipe.load().eval(),
        (recipe.example,),
        path,
        input_names=[recipe.input],
        output_names=[recipe.output],
        dynamo=(exporter or recipe.exporter) == "dynamo",
    )


def main() -> None:
    known = [*EXPORTS, *READY_MADE]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument(
        "--exporter",
        choices=["dynamo", "torchscript"],
        help="by default each model has its own; torchscript cannot export distilgpt2",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(known):
        parser.error(f"unknown model: {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models or known:
        path = arguments.folder / f"{name}.onnx"
        export(name, path, arguments.exporter)
        print(path, flush=True)


if __name__ == "__main__":
    main()
