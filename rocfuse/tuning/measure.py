"""The measure step: candidates become trials and entries in a database. It needs no MLIR."""

import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from rocfuse.storage.database import Database
from rocfuse.storage.records import Entry, Key, Trial
from rocfuse.support.errors import Error
from rocfuse.tuning.bench import Outcome
from rocfuse.tuning.candidates import Candidate, Search, Subject
from rocfuse.tuning.exam import TestCase, cases_for
from rocfuse.tuning.examiner import SIMULATOR, Examiner
from rocfuse.tuning.pacing import Pace

_AHEAD = 4
"""How many kernels get their candidates and references made while one is on the GPU."""

_Cases = Future[list[TestCase]] | None
_Begun = tuple[Search, _Cases]


class _Untried(Error):
    """The kernel's candidates cannot be judged, through no fault of theirs."""


@dataclass(frozen=True)
class Session:
    database: Database
    examiner: Examiner
    card: Key
    """The key that all kernels share, apart from their digests."""
    _refused: set[tuple[Key, str]] = field(default_factory=set, init=False)

    def key(self, subject: Subject) -> Key:
        return replace(self.card, kernel=subject.kernel.digest)

    def known(self, subject: Subject) -> set[str]:
        """The configs that need no new trial. A modelled search skips all that were tried."""
        trials = self.database.trials(self.key(subject))
        if self._is_modelled:
            return {t.config for t in trials}
        return {t.config for t in trials if t.device == self.examiner.name or t.status != "passed"}

    def winners(self, subject: Subject) -> list[str]:
        """The configs that earlier searches chose, with whichever code generator."""
        return [entry.config for entry in self.database.ranked(self.key(subject))]

    def run(self, searches: Callable[[], Iterable[Search]], pace: Pace) -> dict[str, Any]:
        """Return each kernel's result as JSON data. `searches` leaves out what is `known`."""
        references = ThreadPoolExecutor(_AHEAD)
        pace.callback(references.shutdown, wait=False, cancel_futures=True)

        def begun(search: Search) -> _Begun:
            fewest = 2 if self._is_modelled else 1  # a modelled default is not run
            is_tried = len(search.pending) >= fewest and not pace.is_over()
            return search, references.submit(self._cases_for, search.subject) if is_tried else None

        results, tried = {}, defaultdict[str, Counter[str]](Counter)
        tune = self._model if self._is_modelled else self._measure
        while True:
            for search, cases in _ahead(map(begun, searches())):
                name, problem = search.subject.name, None
                try:
                    tried[name].update(tune(search.subject, pace.candidates(search), cases))
                except _Untried as error:
                    problem = error.message
                    warnings.warn(f"kernel '{name}' is not tuned: {problem}", stacklevel=1)
                search.abandon()
                results[name] = self._result(search.subject, tried[name], problem)
            if self._is_modelled or not pace.go_round_again():
                return results

    @property
    def _is_modelled(self) -> bool:
        return self.examiner.name == SIMULATOR

    def _cases_for(self, subject: Subject) -> list[TestCase]:
        """The simulator times nothing, and is spared the variants' own shapes, which are large."""
        if self._is_modelled and not subject.launches and len(subject.samples) > 1:
            subject = replace(subject, samples=subject.samples[:-1])
        return cases_for(subject)

    def _measure(
        self, subject: Subject, candidates: Iterator[Candidate], cases: _Cases
    ) -> Iterator[str]:
        for candidate in candidates:
            outcome = self._attempt(subject, candidate, cases)
            self._record(subject, candidate, outcome)
            yield outcome.status
        self.database.prefer(self.key(subject), self.examiner.name, subject.default)

    def _model(
        self, subject: Subject, candidates: Iterator[Candidate], cases: _Cases
    ) -> Iterator[str]:
        """The first after the default that is right on the simulator wins, as they come sorted."""
        if (default := next(candidates, None)) is None:
            return
        best, kept = default, self.database.entry(self.key(subject))
        for candidate in candidates:
            if kept is not None and kept.config == candidate.config:
                return  # it won an earlier search
            outcome = self._attempt(subject, candidate, cases)
            yield outcome.status
            if outcome.status == "passed":
                best = candidate
                break
            self._record(subject, candidate, outcome)
        times = best.config, best.modelled_seconds, default.config, default.modelled_seconds
        entry = Entry(self.key(subject), "modelled", SIMULATOR, *times, time.time())
        self.database.offer(subject.kernel, entry)

    def _attempt(self, subject: Subject, candidate: Candidate, cases: _Cases) -> Outcome:
        if candidate.status != "passed":
            return Outcome(candidate.status, detail=candidate.detail)
        assert cases is not None
        try:
            outcome = self.examiner.attempt(cases.result(), candidate)
        except (Error, MemoryError) as problem:
            self.examiner.close()
            raise _Untried(getattr(problem, "message", "not enough memory")) from None
        if outcome.status != "passed" and candidate.config == subject.default:
            message = f"kernel '{subject.name}' fails with its default config: {outcome.detail}"
            warnings.warn(message, stacklevel=1)
        return outcome

    def _record(self, subject: Subject, candidate: Candidate, outcome: Outcome) -> None:
        # A failure to build may be the machine's, and must not bar the config for good.
        if outcome.status == "refused":
            self._refused.add((self.key(subject), candidate.config))
        else:
            trial = Trial(self.key(subject), self.examiner.name, candidate.config, **vars(outcome))
            self.database.record(subject.kernel, trial, subject.default)

    def _result(self, subject: Subject, tried: Counter[str], problem: str | None) -> dict[str, Any]:
        key = self.key(subject)
        entries = self.database.ranked(key)
        entry = next((x for x in entries if (key, x.config) not in self._refused), None)
        return {
            "summary": subject.kernel.summary,
            "launches": subject.launches,
            "timed_at": dict(subject.timed.values),
            "perf_config": entry.config if entry else subject.default,
            "config_origin": entry.origin if entry else "default",
            "seconds": entry and entry.seconds,
            "default_config": subject.default,
            "default_seconds": entry and (entry.default_seconds or None),
            "tried": dict(tried),
            "problem": problem,
        }


def _ahead(items: Iterable[_Begun]) -> Iterator[_Begun]:
    waiting = deque[_Begun]()
    for item in items:
        waiting.append(item)
        if len(waiting) > _AHEAD:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
