"""From a prompt to tokens, and from tokens to text."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from rocfuse.generation.folder import settings
from rocfuse.support.errors import Error, reading

try:
    import tokenizers
    from jinja2 import ext, nodes, parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment
except ImportError as problem:
    raise Error(f"generating needs `pip install 'rocfuse[generate]'`: {problem}") from None


class Tokenizer:
    """Hugging Face's tokenizer, with the model's chat template."""

    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / "tokenizer.json"
        with reading(path, (Exception,), "this is not a tokenizer"):
            whole = settings(path) | {"padding": None, "truncation": None}
            codec: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
            # Version 1 has this extra step, but transformers may hold a user to an earlier one.
            self._codec = codec.compile() if hasattr(codec, "compile") else codec

    def encode(self, prompt: str, raw: bool) -> list[int]:
        """A chat template writes the special tokens itself."""
        if not isinstance(prompt, str):
            raise Error(f"the prompt must be a string, not {type(prompt).__name__}")
        text = prompt if raw else self._as_chat(prompt)
        try:
            text.encode()
        except UnicodeError:
            raise Error("the prompt is not valid Unicode") from None
        return list(self._codec.encode(text, add_special_tokens=raw).ids)

    def pieces(self, tokens: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `context`. A character waits for the last of its bytes.

        A token's text can depend on the one before, so each piece is decoded after the last.
        """
        decode = partial(self._codec.decode, skip_special_tokens=True)
        before = list(context)
        held: list[int] = []
        for token in tokens:
            held.append(token)
            piece = decode(before + held)[len(decode(before)) :]
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                before, held = held, []
        if held and (rest := decode(held)):
            yield rest

    def _as_chat(self, prompt: str) -> str:
        config = settings(self._folder / "tokenizer_config.json")
        template, path = self._template(config)
        named = settings(self._folder / "special_tokens_map.json") | config
        special = {
            name: x.get("content") if isinstance(x, dict) else x
            for name, x in named.items()
            if name.endswith("_token") and isinstance(x, str | dict)
        }
        chat = {"messages": [{"role": "user", "content": prompt}], "add_generation_prompt": True}
        with reading(path, (Exception,), "the chat template failed"):
            compiled = _sandbox().from_string(template)
            return compiled.render(special | chat, tools=None, documents=None)

    def _template(self, config: dict[str, Any]) -> tuple[str, Path]:
        if (path := self._folder / "chat_template.jinja").exists():
            with reading(path, (UnicodeError,), "this is not UTF-8"):
                return path.read_text("utf-8"), path
        found = config.get("chat_template")
        if isinstance(found, list):
            defaults = (x for x in found if isinstance(x, dict) and x.get("name") == "default")
            found = next(defaults, {}).get("template")
        if not isinstance(found, str):
            raise Error(
                "the folder has no chat_template.jinja, and no chat_template in "
                "tokenizer_config.json; use --raw, or raw=True, to continue the prompt as it is",
                str(self._folder),
            )
        return found, self._folder / "tokenizer_config.json"


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _sandbox() -> ImmutableSandboxedEnvironment:
    """A template is code from a download. It gets what Hugging Face's templates expect."""

    def refuse(message: object) -> NoReturn:
        raise Error(f"the chat template refuses the prompt: {message}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    sandbox.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
    return sandbox
