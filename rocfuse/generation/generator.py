"""From an exporter's folder and a prompt to text."""

import logging
import os
import time
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property, partial
from numbers import Integral

from rocfuse.driver.compiler import compile_with
from rocfuse.driver.options import Options
from rocfuse.generation.folder import Folder
from rocfuse.generation.loop import NEW, PAST, TokenLoop
from rocfuse.generation.sampling import Sampling
from rocfuse.generation.text import Tokenizer
from rocfuse.runtime.gpu.devices import arch_for, driver_name
from rocfuse.runtime.program import Program
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.support.imports import require_mlir
from rocfuse.support.progress import Progress, logged
from rocfuse.types.state import DEFAULT_CAPACITY

log = logging.getLogger("rocfuse")

GREEDY = Sampling(temperature=0)
CHUNK = 256
"""The most tokens of a prompt in one run, which bounds the workspace."""
_TYPICAL_PAST = 512


class Generator:
    """A language model. It works on one prompt at a time, and compiles when first needed."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        arch: str | None = None,
        device: str | None = None,
        *,
        sampling: Sampling = GREEDY,
        dtype: str | None = None,
        context: int | None = None,
        cache: bool = True,
        progress: Progress | None = None,
    ) -> None:
        """`context` is the capacity of the key and value cache. `cache` is as for `compile`."""
        self._folder = Folder.read(files.as_path(folder, "folder"))
        self._tokenizer = Tokenizer(self._folder.path)
        if not isinstance(sampling, Sampling):
            raise Error(f"sampling must be a Sampling, not {sampling!r}")
        most = self._folder.positions
        if context is None:
            context = min(most or DEFAULT_CAPACITY, DEFAULT_CAPACITY)
        self.context = _at_least(2, context, "the context")
        if most is not None and context > most:
            raise Error(f"the context cannot be {context}: the model has {most} positions")
        if arch is not None and device != "sim":
            driver_name(Options.of(arch).arch, device)
        self._arch, self._device, self._dtype = arch, device, dtype
        self._sampling, self._cache, self._progress = sampling, cache, progress
        self._started = 0

    @cached_property
    def program(self) -> Program:
        """One Program serves the prompt and every later token, so the weights are loaded once."""
        require_mlir("compiling")
        from rocfuse.generation.step import step_model

        arch, chunk = self._arch or arch_for(self._device), min(CHUNK, self.context)
        symbols = {
            PAST: (0, min(_TYPICAL_PAST, self.context // 2), self.context),
            NEW: (1, chunk // 2, chunk),
        }
        step = step_model(self._folder.model, self._sampling, self._dtype)
        options = Options.of(arch, symbols=symbols, dtype=self._dtype, state=step.state)
        return compile_with(step.model, options, self._cache, self._progress or logged(log.info))

    @cached_property
    def _loop(self) -> TokenLoop:
        return TokenLoop(self.program, self._device, self._sampling.inputs)

    def generate(
        self,
        prompt: str,
        max_new_tokens: int | None = None,
        *,
        raw: bool = False,
        seed: int | None = None,
    ) -> "Generation":
        """Start an answer to `prompt`, or with `raw` its continuation. Any earlier one ends."""
        tokens = self._tokenizer.encode(prompt, raw)
        if not tokens:
            raise Error("the prompt has no tokens")
        if len(tokens) > self.context:
            raise Error(
                f"the prompt has {len(tokens)} tokens, but the cache has room for {self.context}; "
                "raise that with --context, or context="
            )
        count, limit = self.context - len(tokens) + 1, "context"
        if max_new_tokens is not None and _at_least(0, max_new_tokens, "max_new_tokens") <= count:
            count, limit = max_new_tokens, "max_new_tokens"
        seed = seed if seed is None else _at_least(0, seed, "the seed")
        self._started += 1
        source = self._tokens(self._loop, self._started, tokens, count, seed)
        decode = partial(self._tokenizer.pieces, context=tokens if raw else ())
        return Generation(tokens, source, decode, self._folder.end_tokens, limit)

    def _tokens(
        self, loop: TokenLoop, number: int, prompt: list[int], count: int, seed: int | None
    ) -> Iterator[int]:
        source = loop.run(prompt, count, seed)
        for _ in range(count):
            if number != self._started:
                raise Error("this generation cannot go on, since a later one has taken the cache")
            yield next(source)

    def cost_of_a_token(self, past: int) -> tuple[int, int]:
        """The launches of one step after `past` tokens, and the bytes that they move."""
        launches = self.program.planner.at({PAST: past, NEW: 1}).manifest.launches
        return len(launches), sum(x.bytes_read + x.bytes_written for x in launches)


class Generation:
    """Iterate over it to get the text piece by piece. The attributes grow meanwhile."""

    def __init__(
        self,
        prompt: list[int],
        source: Iterator[int],
        decode: Callable[[Iterable[int]], Iterator[str]],
        end_tokens: Container[int],
        limit: str,
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        """The new tokens, with the end token if there was one."""
        self.text = ""
        self.stop_reason: str | None = None
        """Once it is over: "end_token", "max_new_tokens" or "context"."""
        self.prompt_seconds: float | None = None
        """The time until the first new token."""
        self.tokens_per_second: float | None = None
        """The rate of the tokens after the first."""
        self._pieces = decode(self._follow(source, end_tokens, limit))

    def __iter__(self) -> Iterator[str]:
        for piece in self._pieces:
            self.text += piece
            yield piece

    def finish(self) -> "Generation":
        """Generate the rest."""
        for _ in self:
            pass
        return self

    def _follow(self, source: Iterator[int], ends: Container[int], limit: str) -> Iterator[int]:
        start = time.perf_counter()
        for token in source:
            elapsed = time.perf_counter() - start
            if self.prompt_seconds is None:
                self.prompt_seconds = elapsed
            else:
                self.tokens_per_second = len(self.tokens) / (elapsed - self.prompt_seconds)
            self.tokens.append(token)
            if token in ends:
                self.stop_reason = "end_token"
                return
            yield token
        self.stop_reason = limit


def _at_least(least: int, number: object, what: str) -> int:
    if not isinstance(number, Integral) or int(number) < least:
        raise Error(f"{what} must be an integer from {least} up, not {number!r}")
    return int(number)
