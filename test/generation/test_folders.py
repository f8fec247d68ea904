"""Text, chat templates, and folders that cannot be used. Nothing here compiles."""

import json

import onnx
import pytest
from support.model_folders import VOCABULARY, layer, write_folder

from rocfuse import Error
from rocfuse.generation import Generator
from rocfuse.generation.folder import Folder
from rocfuse.generation.text import Tokenizer
from rocfuse.tools.main import main


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, "optimum")


def complaint(folder, capsys, *flags):
    assert main(["generate", str(folder), "--prompt", "a", "--device", "sim", *flags]) == 1
    return capsys.readouterr().err


def test_a_character_is_not_split(folder):
    tokenizer = Tokenizer(folder)
    tokens = tokenizer.encode("a€b", raw=True)
    assert len(tokens) == 6
    assert list(tokenizer.pieces(tokens)) == ["a", "€", "b"]
    assert list(tokenizer.pieces(tokens[2:], context=tokens[:2])) == ["€", "b"]
    assert list(tokenizer.pieces(tokens[:4])) == ["a", "\ufffd"]


def test_a_piece_keeps_the_space_that_a_first_token_would_lose(folder):
    spaces = {"type": "Metaspace", "replacement": "_", "prepend_scheme": "always", "split": True}
    words = {"type": "WordLevel", "vocab": {"_a": 0, "_b": 1, "c": 2}, "unk_token": "c"}
    contents = {"version": "1.0", "model": words, "decoder": spaces}
    (folder / "tokenizer.json").write_text(json.dumps(contents))
    assert list(Tokenizer(folder).pieces([0, 1, 2, 0])) == ["a", " b", "c", " a"]
    assert list(Tokenizer(folder).pieces([1], context=[0])) == [" b"]


def test_a_chat_has_one_start_token(folder):
    tokens = Tokenizer(folder).encode("hi", raw=False)
    assert [VOCABULARY[n] for n in tokens] == ["<s>", *"hiĠso"]


def test_the_default_of_several_templates_is_used(folder):
    templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert Tokenizer(folder).encode("hi", raw=False) == [3]


def test_a_template_may_mark_the_assistants_words(folder):
    (folder / "chat_template.jinja").write_text("a{% generation %}b{% endgeneration %}")
    tokens = Tokenizer(folder).encode("hi", raw=False)
    assert [VOCABULARY[n] for n in tokens] == ["a", "b"]


def test_the_generation_config_has_the_last_word_on_end_tokens(folder):
    (folder / "config.json").write_text('{"eos_token_id": 0}')
    assert Folder.read(folder).end_tokens == {0}
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    assert Folder.read(folder).end_tokens == {1, 2}


def test_one_error_names_all_the_missing_files(tmp_path, capsys):
    assert (
        "the folder has no model.onnx or onnx/model.onnx, and no config.json or "
        "genai_config.json, and no tokenizer.json"
    ) in complaint(tmp_path, capsys)
    assert "there is no such folder" in complaint(tmp_path / "absent", capsys)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", "{", "this is not valid JSON"),
        ("config.json", "[]", "this is not a JSON object"),
        ("config.json", '{"n_positions": "many"}', "the context length must be above 0"),
        ("generation_config.json", '{"eos_token_id": "x"}', "eos_token_id must be an integer"),
        ("tokenizer.json", "{}", "this is not a tokenizer"),
        ("tokenizer_config.json", "{}", "no chat_template in tokenizer_config.json; use --raw"),
        ("chat_template.jinja", "{% if %}", "the chat template failed"),
        ("chat_template.jinja", "{{ ''.__class__.__mro__ }}", "is unsafe"),
        ("chat_template.jinja", "{{ raise_exception('no') }}", "refuses the prompt: no"),
        ("chat_template.jinja", "", "the prompt has no tokens"),
        ("onnx/model.onnx", "version https://git-lfs", "this is a Git LFS pointer"),
        ("onnx/model.onnx", "", "the model has no input 'input_ids', and no output 'logits'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(folder, capsys, name, contents, message):
    (folder / name).write_text(contents)
    assert message in complaint(folder, capsys)


def test_a_model_that_is_no_decoder_with_a_cache_is_refused(tmp_path, capsys):
    model = layer("optimum")
    path = write_folder(tmp_path, "optimum", model) / "onnx" / "model.onnx"
    model.graph.input[2].name = "pixels"
    onnx.save(model, path)
    assert "no value for the model's inputs 'pixels'" in complaint(tmp_path, capsys)
    del model.graph.input[2:]
    onnx.save(model, path)
    assert "Optimum's task is text-generation-with-past" in complaint(tmp_path, capsys)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--context 25", "the context cannot be 25: the model has 24 positions"),
        ("--max-new-tokens -1", "max_new_tokens must be an integer from 0 up"),
        ("--seed -1", "the seed must be an integer from 0 up"),
        ("--top-p 2", "top-p must be above 0 and at most 1"),
        ("--arch gfx942 --device cuda", 'a program for gfx942 runs on the device "hip"'),
    ],
)
def test_bad_flags_are_refused_before_compiling(folder, capsys, flags, message):
    assert message in complaint(folder, capsys, *flags.split())


@pytest.mark.parametrize(("prompt", "message"), [("\udcff", "not valid Unicode"), (1, "a string")])
def test_a_prompt_must_be_text(folder, prompt, message):
    with pytest.raises(Error, match=message):
        Generator(folder, device="sim").generate(prompt)
