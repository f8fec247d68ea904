"""The trained transformers that export_models.py downloads."""

from dataclasses import dataclass
from typing import Any

from workloads.exported import Exported


@dataclass(frozen=True)
class Transformer(Exported):
    name: str
    repository: str
    auto_class: str
    part: str = ""
    """The submodule that was exported, if not all of it."""
    group: str = "transformers"

    def inputs(self) -> dict[str, Any]:
        from real_models import MODELS

        return next(model.inputs for model in MODELS if model.name == self.name)

    def original(self) -> tuple[Any, Any]:
        import transformers

        whole = getattr(transformers, self.auto_class).from_pretrained(self.repository)
        return whole.get_submodule(self.part), whole.config.to_dict()

    def rebuilt(self, config: Any) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(**config | {"use_cache": False})
        return getattr(transformers, self.auto_class).from_config(config).get_submodule(self.part)

    def call(self, module: Any, *inputs: Any) -> Any:
        return module(**dict(zip(self.inputs(), inputs)))[0]


WORKLOADS = (
    Transformer("minilm", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    Transformer("vit", "google/vit-base-patch16-224", "AutoModelForImageClassification"),
    Transformer("distilgpt2", "distilbert/distilgpt2", "AutoModelForCausalLM"),
    Transformer("whisper_encoder", "openai/whisper-tiny", "AutoModel", "encoder"),
)
