"""Folders as the exporters write them, with one layer and a vocabulary of 32 tokens."""

import json
import string

import onnx
from support.language_models import genai_layer, greedy_steps, optimum_layer

# The last four are how byte-level tokenizers spell a space and the three bytes of the euro sign.
VOCABULARY = ["<s>", "</s>", *string.ascii_lowercase, "Ġ", "â", "Ĥ", "¬"]
TEMPLATE = """{{ bos_token }}{% for x in messages %}
  {% if x.role == 'user' %}{{ x.content }}{% endif %}
{% endfor %}
{% if add_generation_prompt %} so{% endif %}"""

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_START, _TEXT = (
    {"SpecialToken": {"id": "<s>", "type_id": 0}},
    {"Sequence": {"id": "A", "type_id": 0}},
)
_TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": n, "content": VOCABULARY[n], "special": True, **_FLAGS} for n in (0, 1)
    ],
    "pre_tokenizer": _BYTES,
    "decoder": _BYTES,
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [_START, _TEXT],
        "pair": [_START, _TEXT, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    },
    "model": {"type": "BPE", "vocab": {x: n for n, x in enumerate(VOCABULARY)}, "merges": []},
}


def layer(exporter):
    model = {"optimum": optimum_layer, "genai": genai_layer}[exporter]()
    names = {f"past_{x}": f"past_key_values.0.{x}" for x in ("key", "value")}
    names |= {f"present_{x}": f"present.0.{x}" for x in ("key", "value")}
    for info in (*model.graph.input, *model.graph.output):
        info.name = names.get(info.name, info.name)
    for values in (x for node in model.graph.node for x in (node.input, node.output)):
        values[:] = [names.get(name, name) for name in values]
    return model


def write_folder(path, exporter, model=None):
    files = {"tokenizer.json": _TOKENIZER}
    if exporter == "genai":
        files["genai_config.json"] = {
            "model": {"context_length": 24, "decoder": {"filename": "decoder.onnx"}}
        }
        files["tokenizer_config.json"] = {"bos_token": "<s>"}
        (path / "chat_template.jinja").write_text(TEMPLATE)
        onnx.save(model or layer(exporter), path / "decoder.onnx", save_as_external_data=True)
    else:
        files["config.json"] = {"max_position_embeddings": 24}
        files["tokenizer_config.json"] = {
            "bos_token": {"content": "<s>"},
            "chat_template": TEMPLATE,
        }
        (path / "onnx").mkdir()
        onnx.save(model or layer(exporter), path / "onnx" / "model.onnx")
    for name, contents in files.items():
        (path / name).write_text(json.dumps(contents))
    return path


def greedy_tokens(model, program, prompt, count):
    """onnxruntime's. `program` is a Generator's, which knows the types of the caches."""
    graph = (
        model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    ).graph
    inputs = {x.name: program.state.types.get(x.name) for x in graph.input}
    steps = greedy_steps(model, inputs, [prompt], count)
    return [int(outputs[0][0, -1].argmax()) for _, outputs in steps]
