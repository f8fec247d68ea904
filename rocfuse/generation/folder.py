"""An exporter's folder: where its model is, and what its JSON files say."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocfuse.support.errors import Error, reading

_MODELS = ("model.onnx", "onnx/model.onnx")
_CONFIGS = ("config.json", "genai_config.json")
_POSITIONS = ("context_length", "max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Folder:
    path: Path
    model: Path
    end_tokens: frozenset[int]
    positions: int | None
    """The most tokens that the model can attend to, if a config says."""

    @staticmethod
    def read(path: Path) -> "Folder":
        """One error names all the files that are missing."""
        if not path.is_dir():
            problem = "this is a file" if path.exists() else "there is no such folder"
            raise Error(f"{problem}; give the folder that the exporter wrote", str(path))
        genai = _section(settings(path / "genai_config.json"), "model")
        named = _section(genai, "decoder").get("filename")
        models = (named,) if isinstance(named, str) else _MODELS
        needed = (models, _CONFIGS, ("tokenizer.json",))
        found = [next((path / x for x in names if (path / x).is_file()), None) for names in needed]
        missing = [" or ".join(names) for names, file in zip(needed, found) if file is None]
        if missing or found[0] is None:
            raise Error(f"the folder has no {', and no '.join(missing)}", str(path))

        configs = [settings(path / "generation_config.json"), genai, settings(path / "config.json")]
        ends = _first(configs, "eos_token_id")
        ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if not all(isinstance(x, int) for x in ends):
            raise Error(f"eos_token_id must be an integer or a list of them, not {ends}", str(path))
        positions = _first(configs, *_POSITIONS)
        if not (positions is None or (isinstance(positions, int) and positions > 0)):
            raise Error(f"the context length must be above 0, not {positions!r}", str(path))
        return Folder(path, found[0], frozenset(ends), positions)


def settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file does not exist."""
    if not path.exists():
        return {}
    with reading(path, (ValueError, RecursionError), "this is not valid JSON"):
        if not isinstance(found := json.loads(path.read_bytes()), dict):
            raise Error("this is not a JSON object")
    return found


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := config.get(key), dict) else {}


def _first(configs: list[dict[str, Any]], *keys: str) -> Any:
    return next((x[key] for x in configs for key in keys if x.get(key) is not None), None)
