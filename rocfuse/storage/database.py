"""The tuning database. Each method is one transaction, so many processes can share the file."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, TypeVar

from rocfuse.storage import sqlite_file
from rocfuse.storage.cache import cache_folder
from rocfuse.storage.records import Entry, Key, Trial, TunedKernel, ranked, winner
from rocfuse.storage.sqlite_file import KEY_COLUMNS
from rocfuse.support import files

Record = TypeVar("Record", Entry, Trial)

_HAS_KEY = f"({KEY_COLUMNS}) = (?, ?, ?, ?, ?)"
_HAS_CARD = "(arch, compute_units, wave_size) = (?, ?, ?)"


def default_path() -> Path:
    """The database that a compile reads."""
    return cache_folder() / "tuning.db"


class Database:
    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, writable: bool = False
    ) -> None:
        self.path = default_path() if path is None else Path(path)
        files.protect(self.path, "tuning database")
        self._connection = sqlite_file.connect(self.path, writable=writable)

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    def kernels(self) -> dict[str, TunedKernel]:
        return self._kernels("")

    def older_kernels(self, card: Key) -> dict[str, TunedKernel]:
        """Read only the kernels for which the card has an entry from another code generator."""
        older = f"SELECT kernel FROM entries WHERE {_HAS_CARD} AND generator != ?"
        values = card.arch, card.compute_units, card.wave_size, card.generator
        return self._kernels(f"WHERE digest IN ({older}) ORDER BY digest", values)

    def entries(self) -> list[Entry]:
        with self._transaction():
            return self._select(Entry, f"entries ORDER BY arch, {KEY_COLUMNS}")

    def entry(self, key: Key) -> Entry | None:
        with self._transaction():
            return self._entry(key)

    def trials(self, key: Key | None = None) -> list[Trial]:
        with self._transaction():
            return self._select(Trial, "trials") if key is None else self._trials(key)

    def card_in_use(self, arch: str, wave_size: int) -> int | None:
        """The compute units of the card that compiles are for: of `arch`, the one measured last."""
        with self._transaction():
            entries = self._select(
                Entry, "entries WHERE (arch, wave_size) = (?, ?)", (arch, wave_size)
            )
        return max(entries, key=lambda x: x.standing).key.compute_units if entries else None

    def history(self, card: Key, kernel: str | None = None) -> tuple[list[Entry], list[Trial]]:
        """A card's entries from every code generator, and the trials of their configs."""
        values = [card.arch, card.compute_units, card.wave_size]
        where = f"WHERE {_HAS_CARD}"
        if kernel is not None:
            where, values = f"{where} AND kernel = ?", [*values, kernel]
        with self._transaction():
            entries = self._select(Entry, f"entries {where} ORDER BY {KEY_COLUMNS}", values)
            winners = f"trials {where} AND config IN (SELECT config FROM entries)"
            return entries, self._select(Trial, winners, values)

    def ranked(self, key: Key) -> list[Entry]:
        """The entries that a compile under `key` may use, the best first."""
        return ranked(key, *self.history(key, key.kernel))

    def record(self, kernel: TunedKernel, trial: Trial, default: str) -> None:
        """Keeps a trial, and brings the kernel's entry up to date with it."""
        with self._transaction(writes=True):
            self._insert("OR IGNORE INTO kernels", kernel)
            self._add_trial(trial)
            self._elect(trial.key, trial.device, default, time.time())

    def prefer(self, key: Key, device: str, default: str) -> None:
        """Makes `device` the one measured last, though all its trials are from earlier."""
        with self._transaction(writes=True):
            self._elect(key, device, default, time.time())

    def offer(self, kernel: TunedKernel, entry: Entry) -> None:
        """Keeps an entry, unless the one that is there outranks it."""
        with self._transaction(writes=True):
            self._insert("OR IGNORE INTO kernels", kernel)
            self._offer(entry)

    def merge(self, other: "Database") -> int:
        """Takes all that `other` knows, and says how many entries that added or changed."""
        # Kernels come last, so that each entry has its own even if `other` is being written.
        entries, trials, kernels = other.entries(), other.trials(), other.kernels()
        with self._transaction(writes=True):
            before = self._choices()
            for kernel in kernels.values():
                self._insert("OR IGNORE INTO kernels", kernel)
            for trial in trials:
                self._add_trial(trial)
            for entry in entries:
                self._offer(entry)
            for key in {record.key for record in trials} | {record.key for record in entries}:
                if (kept := self._entry(key)) is not None:
                    self._elect(key, kept.device, kept.default, kept.recorded)
            return len(self._choices() - before)

    def remove(self, entries: Iterable[Entry]) -> None:
        """Also remove their trials, which would restore them. Keep any entry that has changed."""
        with self._transaction(writes=True):
            for entry in entries:
                if self._entry(entry.key) == entry:
                    for table in ("entries", "trials"):
                        self._delete(table, entry.key)
            self._connection.execute(
                "DELETE FROM kernels WHERE digest NOT IN "
                "(SELECT kernel FROM entries UNION SELECT kernel FROM trials)"
            )

    def back_up(self, path: Path) -> None:
        with sqlite_file.explained(path):
            path.touch(exist_ok=False)
            try:
                with closing(sqlite3.connect(path)) as copy:
                    self._connection.backup(copy)
            except BaseException:
                path.unlink()  # half a backup must not pass for one
                raise

    @contextmanager
    def _transaction(self, writes: bool = False) -> Iterator[None]:
        with (
            sqlite_file.explained(self.path),
            sqlite_file.transaction(self._connection, writes=writes),
        ):
            yield

    def _add_trial(self, trial: Trial) -> None:
        """The first result stands, except that a failure is never hidden by a pass."""
        self._insert(f"OR {'IGNORE' if trial.status == 'passed' else 'REPLACE'} INTO trials", trial)

    def _offer(self, entry: Entry) -> None:
        if (kept := self._entry(entry.key)) is None or entry.outranks(kept):
            self._insert("OR REPLACE INTO entries", entry)

    def _elect(self, key: Key, device: str, default: str, recorded: float) -> None:
        """Pick the best config on `device`, leaving out any that failed on any GPU model."""
        trials = self._trials(key)
        failed = {trial.config for trial in trials if trial.status != "passed"}
        rivals = {t.config: t for t in trials if t.device == device and t.config not in failed}
        if best := winner(rivals.values(), default):
            before = rivals[default].seconds if default in rivals else 0.0
            entry = Entry(
                key, "measured", device, best.config, best.seconds, default, before, recorded
            )
            self._insert("OR REPLACE INTO entries", entry)
        elif (kept := self._entry(key)) is not None and kept.config in failed:
            self._delete("entries", key)
            if others := {t.device for t in trials if t.config not in failed}:
                heir = kept.device if kept.device in others else min(others)
                self._elect(key, heir, default, kept.recorded)

    def _kernels(self, where: str, values: Sequence[Any] = ()) -> dict[str, TunedKernel]:
        with self._transaction():
            rows = self._connection.execute(f"SELECT * FROM kernels {where}", values).fetchall()
        return {row[0]: TunedKernel(row[0], row[1], bool(row[2]), *row[3:]) for row in rows}

    def _choices(self) -> set[tuple[Key, str, str]]:
        return {(x.key, x.origin, x.config) for x in self._select(Entry, "entries")}

    def _entry(self, key: Key) -> Entry | None:
        return next(iter(self._select(Entry, f"entries WHERE {_HAS_KEY}", astuple(key))), None)

    def _trials(self, key: Key) -> list[Trial]:
        return self._select(Trial, f"trials WHERE {_HAS_KEY}", astuple(key))

    def _delete(self, table: str, key: Key) -> None:
        self._connection.execute(f"DELETE FROM {table} WHERE {_HAS_KEY}", astuple(key))

    def _select(self, kind: type[Record], rows: str, values: Sequence[Any] = ()) -> list[Record]:
        found, first = self._connection.execute(f"SELECT * FROM {rows}", values), len(fields(Key))
        return [kind(Key(*row[:first]), *row[first:]) for row in found]

    def _insert(self, how: str, record: TunedKernel | Trial | Entry) -> None:
        values = astuple(record)
        if not isinstance(record, TunedKernel):
            values = (*values[0], *values[1:])
        self._connection.execute(f"INSERT {how} VALUES ({', '.join('?' * len(values))})", values)
