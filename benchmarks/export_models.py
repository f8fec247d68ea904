"""Export the benchmark models to ONNX: six from Hugging Face, and the twelve of `networks`.

    python benchmarks/export_models.py FOLDER [MODEL ...] [--exporter dynamo|torchscript]

Needs torch, transformers, onnxscript and, for ResNet-18, timm. rocfuse itself needs none of them.
"""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import networks
import torch
from huggingface_hub import hf_hub_download
from networks.hugging_face import FirstOutput
from workloads import architectures

IMAGE = torch.zeros(1, 3, 224, 224)


@dataclass(frozen=True)
class Export:
    load: Callable[[], torch.nn.Module]
    examples: dict[str, torch.Tensor]
    output: str
    exporter: str = "dynamo"


def resnet18() -> torch.nn.Module:
    import timm

    return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)


def classifier(name: str) -> torch.nn.Module:
    from transformers import AutoModelForImageClassification

    return FirstOutput(AutoModelForImageClassification.from_pretrained(name), "pixel_values")


def distilgpt2() -> torch.nn.Module:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return FirstOutput(model, "input_ids", use_cache=False)


def whisper_encoder() -> torch.nn.Module:
    from transformers import WhisperModel

    return FirstOutput(
        WhisperModel.from_pretrained("openai/whisper-tiny").encoder, "input_features"
    )


EXPORTS = {
    "resnet18": Export(resnet18, {"input": IMAGE}, "logits", "torchscript"),
    "resnet50": Export(
        partial(classifier, "microsoft/resnet-50"), {"pixel_values": IMAGE}, "logits"
    ),
    "vit": Export(
        partial(classifier, "google/vit-base-patch16-224"),
        {"pixel_values": IMAGE},
        "logits",
        "torchscript",
    ),
    "distilgpt2": Export(
        distilgpt2, {"input_ids": torch.zeros(1, 128, dtype=torch.int64)}, "logits"
    ),
    "whisper_encoder": Export(
        whisper_encoder, {"input_features": torch.zeros(1, 80, 3000)}, "last_hidden_state"
    ),
} | {
    model.name: Export(
        partial(networks.build, model.name),
        {name: torch.from_numpy(x) for name, x in model.inputs().items()},
        "output",
    )
    for model in architectures.WORKLOADS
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
        tuple(recipe.examples.values()),
        path,
        input_names=list(recipe.examples),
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
