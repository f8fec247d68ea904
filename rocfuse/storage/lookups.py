"""A compile's questions to the tuning database, kept so that they can be asked again."""

import warnings
from collections.abc import Mapping

from rocfuse.errors import Error
from rocfuse.storage.database import Database
from rocfuse.storage.records import Entry
from rocfuse.targets.architectures import architecture
from rocfuse.version import generator_version

Answers = dict[str, dict[str, str | None]]
"""JSON data: by architecture and kernel digest, what the database said. None is no entry."""


class Lookups:
    """It reads the database once, so that one compile sees one state of it."""

    def __init__(self) -> None:
        self.answers: Answers = {}
        self._entries: dict[str, dict[str, Entry]] = {}

    def find(self, arch: str, digest: str) -> Entry | None:
        if arch not in self._entries:
            self._entries[arch] = _entries_in_use(arch)
        entry = self._entries[arch].get(digest)
        answer = None if entry is None else f"{entry.origin} {entry.config}"
        self.answers.setdefault(arch, {})[digest] = answer
        return entry


def still_holds(answers: Mapping[str, Mapping[str, str | None]]) -> bool:
    """Whether a compile would be told the same today."""
    today = Lookups()
    for arch, digests in answers.items():
        for digest in digests:
            today.find(arch, digest)
    return today.answers == answers


def _entries_in_use(arch: str) -> dict[str, Entry]:
    try:
        with Database() as database:
            return database.in_use(arch, architecture(arch).wave_size, generator_version())
    except Error as problem:
        warnings.warn(f"{problem.where}: {problem.message}. Going on untuned.", stacklevel=1)
        return {}
