"""Perf-config strings: hip-ep's `elem:`, `gemm:` and `attn:`, and our own for what they lack."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, ClassVar

from rocfuse.support.errors import Error


def key(
    name: str, default: Any = MISSING, least: int = 1, most: int = 2**20, own: bool = False
) -> Any:
    return field(
        default=default, metadata={"key": name, "range": range(least, most + 1), "own": own}
    )


def _switch(name: str) -> Any:
    """-1 is automatic, 0 off and 1 on."""
    return key(name, -1, -1, 1)


@dataclass(frozen=True)
class Config:
    """A subclass with a `prefix`, and a `key` for each field, is parsed and printed by these."""

    prefix: ClassVar[str]
    waves_per_eu = 0
    """The waves that must fit on one SIMD, which limits registers. 0 leaves that to LLVM."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, legal = getattr(self, entry.name), entry.metadata["range"]
            if value not in legal:
                wanted = f"{legal[0]}" if len(legal) == 1 else f"from {legal[0]} to {legal[-1]}"
                raise Error(f"{entry.metadata['key']} must be {wanted}, not {value}")

    def __str__(self) -> str:
        return self._spelled(self.prefix, fields(self))

    @classmethod
    def spellings(cls) -> dict[str, tuple[Field[Any], ...]]:
        """Map each prefix to the keys that may follow it."""
        return {cls.prefix: fields(cls)}

    @property
    def workspace_key(self) -> str | None:
        """The part of the config, if any, that asks for a workspace."""
        return None

    def _spelled(self, prefix: str, entries: Iterable[Field[Any]]) -> str:
        return prefix + ",".join(f"{e.metadata['key']}={getattr(self, e.name)}" for e in entries)


@dataclass(frozen=True)
class ElementwiseConfig(Config):
    """Each workgroup computes `tile` consecutive elements."""

    prefix = "elem:v1:"
    tile: int = key("tileSize", 256)
    clusters: int = key("numCTAs", 1, most=1)
    waves: int = key("numWaves", 4, most=32)
    stages: int = key("numStages", 1, most=8)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)

    def __str__(self) -> str:
        return self.prefix + ",".join(str(getattr(self, entry.name)) for entry in fields(self))


@dataclass(frozen=True)
class TransposeConfig(Config):
    """Each workgroup turns one tile over in LDS."""

    prefix = "transpose:v1:"
    read: int = key("read")
    """The tile's extent along the axis that is contiguous in the inputs."""
    write: int = key("write")
    """Its extent along the axis that is contiguous in the results."""
    waves: int = key("numWaves", 4, most=32)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)


@dataclass(frozen=True)
class WindowConfig(Config):
    """Each thread computes `vector` channels of `rows` x `columns` pixels. No key changes a bit."""

    prefix = "window:v1:"
    vector: int = key("vector", 1, most=16)
    rows: int = key("rows", 1, most=16)
    columns: int = key("columns", 1, most=32)
    lanes: int = key("lanes", 1, most=1024)
    """The threads that lie side by side along the channels, before the next pixel's."""
    unroll: int = key("unroll", 1, most=256)
    """The taps whose loads are in flight together."""
    waves: int = key("numWaves", 4, most=32)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)


@dataclass(frozen=True)
class NormedWindowConfig(Config):
    """A window whose workgroups have all the channels of their pixels, for the norm behind it."""

    prefix = "normed:v1:"
    vector: int = key("vector", 1, most=16)
    rows: int = key("rows", 1, most=16)
    columns: int = key("columns", 1, most=32)
    unroll: int = key("unroll", 1, most=256)
    waves: int = key("numWaves", 4, most=32)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)


@dataclass(frozen=True)
class ReductionConfig(Config):
    """`lanes` threads share a row, taking `vector` elements at a time. These two fix the bits."""

    prefix = "reduce:v1:"
    lanes: int = key("lanes", most=1024)
    vector: int = key("vector", 1, most=16)
    waves: int = key("numWaves", 4, most=32)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)


@dataclass(frozen=True)
class PackedVectorConfig(Config):
    """`lanes` threads share `rows` rows of packed weights. Only `lanes` fixes the bits."""

    prefix = "packed:v1:"
    lanes: int = key("lanes", most=1024)
    rows: int = key("rows", 1, most=8)
    waves: int = key("numWaves", 4, most=32)
    stages: int = key("numStages", 1, most=8)
    """How many runs of each row a thread loads at once."""
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)


@dataclass(frozen=True)
class DirectConfig(Config):
    """The waves of a workgroup share an m x n tile along K, and load packed weights themselves."""

    prefix = "direct:v1:"
    m: int = key("mPerBlock", 16, most=64)
    n: int = key("nPerBlock", 16, most=128)
    waves: int = key("numWaves", 4, most=16)
    stages: int = key("numStages", 1, most=8)
    """How many runs of each row a thread loads at once."""
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)


@dataclass(frozen=True)
class TiledConfig(Config):
    """What `gemm:` and `attn:` share. A key that is our `own` needs `own_prefix`."""

    own_prefix: ClassVar[str]
    m: int = key("mPerBlock", 32, most=512)
    n: int = key("nPerBlock", 32, most=512)
    k: int = key("kPerBlock", 16, most=512)
    kpack: int = key("kpack", 1, most=4)
    clusters: int = key("numCTAs", 1, most=1)
    waves: int = key("numWaves", 4, most=32)
    instruction_size: int = key("matrixInstrNonkdim", 0, least=0, most=32)
    split_k: int = key("splitKFactor", 1)
    stages: int = key("numStages", 1, most=8)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)
    group: int = key("gridGroupSize", 0, least=0)
    async_copy: int = _switch("useAsyncCopy")
    ping_pong: int = _switch("useBlockPingpong")
    in_thread_transpose: int = _switch("useInThreadTranspose")
    buffer_ops: int = _switch("useBufferOps")
    buffer_atomics: int = _switch("useBufferAtomics")
    reduction_layout: int = _switch("useReductionLayout")
    optimize_epilogue: int = _switch("useOptimizeEpilogue")
    bf16x3: int = _switch("useBf16x3ForF32")
    workgroups: int = key("workgroups", 0, least=0, own=True)
    """The most that are launched, each staying on for more tiles. 0: one for each tile or part."""

    @classmethod
    def hip_ep_fields(cls) -> tuple[Field[Any], ...]:
        """The keys come in hip-ep's order, which has the extents of the tile first."""
        known = (entry for entry in fields(cls) if not entry.metadata["own"])
        return tuple(sorted(known, key=lambda entry: entry.name not in ("m", "n", "columns")))

    @classmethod
    def spellings(cls) -> dict[str, tuple[Field[Any], ...]]:
        return {cls.prefix: cls.hip_ep_fields(), cls.own_prefix: fields(cls)}

    @property
    def workspace_key(self) -> str | None:
        return f"splitKFactor={self.split_k}" if self.split_k > 1 else None

    def __str__(self) -> str:
        changed = [entry for entry in fields(self) if getattr(self, entry.name) != entry.default]
        if any(entry.metadata["own"] for entry in changed):
            return self._spelled(self.own_prefix, changed)
        # Older hip-ep does not know the newest key, so that one is left out unless it is set.
        shown = (x for x in self.hip_ep_fields() if x.name != "bf16x3" or x in changed)
        return self._spelled(self.prefix, shown)


@dataclass(frozen=True)
class GemmConfig(TiledConfig):
    """Each workgroup computes an m x n tile, k at a time."""

    prefix = "gemm:"
    own_prefix = "contract:v1:"
    stream_k: int = key("streamK", 0, least=0, most=1, own=True)
    fixup_kernel: int = key("fixupKernel", 0, least=0, most=1, own=True)
    """Whether partial sums are added by a second kernel, and not by the last workgroup."""
    layers: int = key("wavesAlongK", 1, most=32, own=True)
    """How many waves share the same results, each summing its own depth of every slice."""
    patch_width: int = key("patchWidth", 0, least=0, most=512, own=True)
    """A convolution's tile is a block of pixels this wide, whose input stays in LDS. 0: no."""
    patch_channels: int = key("patchChannels", 0, least=0, most=512, own=True)
    """How many channels of that input are in LDS at once. 0: all."""

    @property
    def workspace_key(self) -> str | None:
        return "streamK=1" if self.stream_k else super().workspace_key


@dataclass(frozen=True)
class AttentionConfig(TiledConfig):
    """Each workgroup takes m queries through the keys, n at a time. `split_k` splits the keys."""

    prefix = "attn:"
    own_prefix = "attention:v1:"
    m: int = key("mPerBlockG0", 32, most=512)
    n: int = key("nPerBlockG0", 32, most=512)
    columns: int = key("nPerBlockG1", 0, least=0, most=256)
    """How much of a value's head one workgroup takes. 0: all of it."""
    fast_exp2: int = key("fastExp2", -1, -1, 1, own=True)
    """1: the bare instruction, which flushes tiny results. 0: with scaling. -1: by the rules."""
    hold_queries: int = key("holdQueries", 0, least=0, most=1, own=True)
    """Whether queries stay in registers, and leave their LDS to the keys and values."""
    layers: int = key("wavesAlongK", 1, most=32, own=True)
    """How many waves share the same few queries, each taking its own part of every tile of keys."""
    unsplit: int = key("unsplitTiles", 0, least=0, own=True)
    """With waves along the keys: up to this many tiles of them are left to one workgroup."""


@dataclass(frozen=True)
class RecurrenceConfig(Config):
    """`lanes` threads share a hidden unit, for `rows` of the batch. Only `lanes` fixes the bits."""

    prefix = "recurrence:v1:"
    lanes: int = key("lanes", most=64)
    waves: int = key("numWaves", 4, most=32)
    rows: int = key("rows", 1, most=64)
    teams: int = key("teams", 0, least=0)
    """How many tiles of `rows` are walked at the same time. 0: all of them."""
    per_step: int = key("perStep", 0, least=0, most=1)
    """Whether the kernel is launched for each step, and not once."""
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)

    @property
    def workspace_key(self) -> str:
        return self.prefix


@dataclass(frozen=True)
class OrderedConfig(Config):
    """`lanes` threads take `vector` elements each. These and `parts` fix the bits."""

    prefix = "ordered:v1:"
    lanes: int = key("lanes", most=1024)
    vector: int = key("vector", 1, most=16)
    parts: int = key("parts", 1, most=1024)
    """The workgroups that share one row of a scan."""
    waves: int = key("numWaves", 4, most=32)
    waves_per_eu: int = key("wavesPerEU", 0, least=0, most=16)

    @property
    def workspace_key(self) -> str:
        return self.prefix


_POSITIONAL = {"v1:": (11, 0), "v2:": (16, 1), "v3:": (16, 0), "v4:": (17, 0), "v5:": (18, 0)}
"""How many of the keys each gives, in order, and how many values follow that rocMLIR discards."""


def kinds(base: type[Config] = Config) -> Iterator[type[Config]]:
    """Yield every class of config that has a prefix, wherever it is defined."""
    for kind in base.__subclasses__():
        yield from (kind,) if "prefix" in vars(kind) else ()
        yield from kinds(kind)


def parse(text: str) -> Config:
    try:
        return _parse(text)
    except Error as error:
        raise Error(f"bad perf_config '{text}': {error.message}") from None


def _parse(text: str) -> Config:
    if text.startswith(ElementwiseConfig.prefix):
        return ElementwiseConfig(*_positional(text, len(fields(ElementwiseConfig))))
    for tiled in (GemmConfig, AttentionConfig):
        for version, (kept, discarded) in _POSITIONAL.items():
            if text.startswith(tiled.prefix + version):
                return tiled(*_positional(text, kept + discarded)[:kept])
    if text.startswith("attn:v6:"):
        names = [entry.name for entry in AttentionConfig.hip_ep_fields() if entry.name != "bf16x3"]
        return AttentionConfig(**dict(zip(names, _positional(text, len(names)))))
    spellings = [(kind, *spelling) for kind in kinds() for spelling in kind.spellings().items()]
    for kind, prefix, entries in spellings:
        body = text.removeprefix(prefix)
        if body != text and ":" not in body:
            return kind(**_keyed(body, entries))
    prefixes = ", ".join(prefix for _, prefix, _ in spellings)
    raise Error(f"it must start with {prefixes}, gemm:v1: to gemm:v5:, or attn:v1: to attn:v6:")


def _integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text.strip()):
        raise Error(f"'{text}' is not an integer")
    return int(text.strip())


def _positional(text: str, count: int) -> list[int]:
    values = text.split(":", 2)[2].split(",")
    if len(values) != count:
        raise Error(f"it needs {count} values, not {len(values)}")
    return [_integer(value) for value in values]


def _keyed(body: str, entries: tuple[Field[Any], ...]) -> dict[str, int]:
    names = {entry.metadata["key"]: entry.name for entry in entries}
    values: dict[str, int] = {}
    for item in body.split(",") if body else ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise Error(f"'{item}' is not key=value")
        if name not in names:
            raise Error(f"unknown key '{name}'; known: {', '.join(names)}")
        if names[name] in values:
            raise Error(f"{name} is given twice")
        values[names[name]] = _integer(value)
    for entry in entries:
        if entry.default is MISSING and entry.name not in values:
            raise Error(f"it needs {entry.metadata['key']}")
    return values
