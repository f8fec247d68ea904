"""The exported transformers, beside the Hugging Face modules that they were exported from.

The machine with the GPU needs no model files. Beside each Program go the module's config and its
small tensors, and there the matrices get seeded values that are bound to both sides.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import rocfuse
from rocfuse.runtime.format import archive
from workloads.workload import Contest, random_weight

_HALF = "f16"


@dataclass(frozen=True)
class Transformer:
    name: str
    repository: str
    auto_class: str
    part: str = ""
    """The submodule that was exported, if not all of it."""
    group: str = "transformers"

    def prepare(self, arch: str, folder: Path, models: Path | None, note: str = "") -> None:
        import transformers
        from real_models import MODELS

        if models is None:
            raise SystemExit(f"{self.name} needs --models, the folder of export_models.py")
        [model] = (model for model in MODELS if model.name == self.name)
        shapes = {name: array.shape for name, array in model.inputs.items()}
        program = rocfuse.compile(model.path(models), arch=arch, shapes=shapes, dtype=_HALF)
        program.save(path := folder / f"{self.name}{note}.rocfuse")
        ours = archive.read(path, with_parameters=True).parameters
        program.save(path, weights=False)

        whole = getattr(transformers, self.auto_class).from_pretrained(self.repository)
        theirs = {
            n: x.detach().numpy() for n, x in whole.get_submodule(self.part).named_parameters()
        }
        sources = {name: found for name, x in ours.items() if (found := _matrix_of(x, theirs))}
        seeded = {source for source, _ in sources.values()}
        np.savez(
            folder / f"{self.name}-tensors.npz",
            description=json.dumps({"config": whole.config.to_dict(), "sources": sources}),
            **{f"ours/{name}": x for name, x in ours.items() if name not in sources},
            **{f"theirs/{name}": x for name, x in theirs.items() if name not in seeded},
        )

    def import_peer(self) -> None:
        import transformers

        getattr(transformers, self.auto_class)
        # The first model imports most of what all need.
        transformers.BertModel  # noqa: B018

    def contest(self, torch: Any, folder: Path) -> Contest:
        import transformers
        from real_models import MODELS

        kept = np.load(folder / f"{self.name}-tensors.npz")
        description = json.loads(str(kept["description"]))
        config = transformers.AutoConfig.for_model(**description["config"] | {"use_cache": False})
        with torch.device("cuda"):
            whole = getattr(transformers, self.auto_class).from_config(config)
        module = whole.get_submodule(self.part).eval()
        for name, parameter in module.named_parameters():
            if f"theirs/{name}" in kept:
                parameter.copy_(torch.from_numpy(kept[f"theirs/{name}"]))
            else:
                parameter.copy_(random_weight(torch, parameter.shape))
        weights = {name[5:]: kept[name] for name in kept if name.startswith("ours/")}
        for name, (source, is_transposed) in description["sources"].items():
            matrix = module.get_parameter(source).detach()
            weights[name] = (matrix.T if is_transposed else matrix).contiguous().cpu().numpy()

        [model] = (model for model in MODELS if model.name == self.name)
        inputs = {name: torch.from_numpy(x).cuda() for name, x in model.inputs.items()}

        def function(*tensors: Any) -> Any:
            return module(**dict(zip(inputs, tensors)))[0]

        module.double()
        truth = function(*(x.double() if x.is_floating_point() else x for x in inputs.values()))
        module.half()
        # The Program takes and gives f32 as the file says, and the peers are spared those casts.
        arguments = [x.half() if x.is_floating_point() else x for x in inputs.values()]
        return Contest(list(inputs.values()), weights, function, arguments, truth, "float16")


def _matrix_of(array: Any, candidates: dict[str, Any]) -> tuple[str, bool] | None:
    """The module's matrix that the exporter wrote as `array`, and whether it transposed it."""
    for name, candidate in candidates.items() if array.ndim >= 2 else ():
        for is_transposed, form in enumerate((candidate, candidate.T)):
            if form.shape == array.shape and np.array_equal(form, array):
                return name, bool(is_transposed)
    return None


WORKLOADS = (
    Transformer("minilm", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    Transformer("vit", "google/vit-base-patch16-224", "AutoModelForImageClassification"),
    Transformer("distilgpt2", "distilbert/distilgpt2", "AutoModelForCausalLM"),
    Transformer("whisper_encoder", "openai/whisper-tiny", "AutoModel", "encoder"),
)
