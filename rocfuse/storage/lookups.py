"""A compile's questions to the tuning database, kept so that they can be asked again."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from rocfuse.storage.database import Database
from rocfuse.storage.records import Entry, Key, Trial, TunedKernel, ranked
from rocfuse.support.errors import Error
from rocfuse.support.version import generator_version
from rocfuse.targets.architectures import architecture

Answers = dict[str, dict[str, list[str]]]
"""The database's answers by architecture and question, as JSON data."""

_OLDER_KERNELS = "*"
"""The question that asks for older kernels. Every other question is a list of digests."""


class _Card:
    """The database's entries for one architecture, from the GPU model that compiles use."""

    def __init__(self, arch: str) -> None:
        wave_size = architecture(arch).wave_size
        self.key = Key("", arch, 0, wave_size, generator_version())
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        self.trials: dict[str, list[Trial]] = defaultdict(list)
        self.older: dict[str, TunedKernel] = {}
        """The kernels that have an entry from another code generator."""
        try:
            with Database() as database:
                units = database.card_in_use(arch, wave_size)
                self.key = replace(self.key, compute_units=units or 0)
                entries, trials = database.history(self.key)
                self.older = database.older_kernels(self.key)
        except Error as problem:
            warnings.warn(f"{problem.where}: {problem.message}. Going on untuned.", stacklevel=1)
            return
        for entry in entries:
            self.entries[entry.key.kernel].append(entry)
        for trial in trials:
            self.trials[trial.key.kernel].append(trial)


class Lookups:
    """It reads the database once, so that one compile sees one state of it."""

    def __init__(self) -> None:
        self.answers: Answers = {}
        self._cards: dict[str, _Card] = {}

    def find(self, arch: str, digest: str, *predecessors: str) -> list[Entry]:
        """The entries of a kernel and of those whose place it takes, the best first."""
        card, digests = self._card(arch), (digest, *predecessors)
        entries = ranked(
            replace(card.key, kernel=digest),
            [entry for each in digests for entry in card.entries[each]],
            [trial for each in digests for trial in card.trials[each]],
        )
        answer = [f"{x.origin} {x.key.generator} {x.config}" for x in entries]
        self.answers[arch][",".join(digests)] = answer
        return entries

    def older_kernels(self, arch: str) -> Mapping[str, TunedKernel]:
        """The kernels that have an entry from another code generator, by their digests."""
        older = self._card(arch).older
        self.answers[arch][_OLDER_KERNELS] = list(older)
        return older

    def _card(self, arch: str) -> _Card:
        if arch not in self._cards:
            self._cards[arch], self.answers[arch] = _Card(arch), {}
        return self._cards[arch]


def still_holds(answers: Mapping[str, Mapping[str, list[str]]]) -> bool:
    """Whether a compile would be told the same today."""
    today = Lookups()
    for arch, questions in answers.items():
        for question in questions:
            if question == _OLDER_KERNELS:
                today.older_kernels(arch)
            else:
                today.find(arch, *question.split(","))
    return today.answers == answers
