"""List, check, clean or merge the tuning database."""

import argparse
import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rocfuse.storage.database import Database
from rocfuse.storage.records import Entry
from rocfuse.support.errors import Error
from rocfuse.support.imports import require_mlir
from rocfuse.support.version import generator_version
from rocfuse.tools.commands.tune import add_database_flag, microseconds
from rocfuse.tools.display import print_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, action in {"list": _list, "check": _check, "clean": _clean, "merge": _merge}.items():
        own = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        own.set_defaults(action=action)
        own.allow_abbrev = False
        add_database_flag(own)
        if action is _merge:
            own.add_argument("others", metavar="FILE", nargs="+", type=Path, help="a database")


def run(arguments: argparse.Namespace) -> int:
    if arguments.database is not None and arguments.action is not _merge:
        _require_file(arguments.database)
    status: int = arguments.action(arguments)
    return status


def _list(arguments: argparse.Namespace) -> int:
    """Show every entry."""
    with Database(arguments.database) as database:
        entries, kernels = database.entries(), database.kernels()
        trials = Counter(trial.key for trial in database.trials())
        targets = {(entry.key.arch, entry.key.wave_size) for entry in entries}
        cards = {target: database.card_in_use(*target) for target in targets}
        keys = {replace(entry.key, generator=generator_version()) for entry in entries}
        best = {entry for key in keys for entry in database.ranked(key)[:1]}

    def use_of(entry: Entry) -> str:
        if entry.key.compute_units != cards[entry.key.arch, entry.key.wave_size]:
            return "no: other card"
        if entry not in best:
            return "no: superseded"
        return "yes" if entry.key.generator == generator_version() else "yes: carried over"

    def row(entry: Entry) -> tuple[object, ...]:
        key, kernel = entry.key, kernels.get(entry.key.kernel)
        return (
            *(key.kernel[:8], kernel.summary if kernel else "?", key.arch, key.compute_units),
            *(entry.origin, use_of(entry), trials[key]),
            *(microseconds(entry.default_seconds), microseconds(entry.seconds), entry.config),
        )

    if entries:
        columns = ("key", "computes", "arch", ">CUs", "origin", "in use", ">trials")
        print_table((*columns, ">default µs", ">tuned µs", "config"), map(row, entries))
    print(f"{database.path}: {_counted(len(entries))}")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    """Find the entries that no longer parse, apply or compile, or that spill."""
    with Database(arguments.database) as database:
        return 1 if _stale(database) else 0


def _clean(arguments: argparse.Namespace) -> int:
    """Remove the entries that check finds, after a backup."""
    with Database(arguments.database) as database:
        stale, path = _stale(database), database.path
    if stale:
        names = (path.with_name(f"{path.name}.backup-{n}") for n in itertools.count(1))
        backup = next(name for name in names if not name.exists())
        with Database(path, writable=True) as database:
            database.back_up(backup)
            database.remove(stale)
        print(f"Removed {_counted(len(stale))}. Backup: {backup}")
    return 0


def _merge(arguments: argparse.Namespace) -> int:
    """Add the entries and trials of other databases."""
    for path in arguments.others:  # all are vetted before any is taken
        _require_file(path)
        with Database(path):
            pass
    with Database(arguments.database, writable=True) as database:
        for path in arguments.others:
            with Database(path) as other:
                print(f"{path}: {_counted(database.merge(other))} added or changed")
    return 0


def _stale(database: Database) -> list[Entry]:
    require_mlir("checking entries")
    from rocfuse.tuning.audit import stale

    entries, kernels = database.entries(), database.kernels()
    reasons = stale(entries, kernels)
    for entry, reason in reasons.items():
        key, kernel = entry.key, kernels.get(entry.key.kernel)
        summary = kernel.summary if kernel else "?"
        print(printable(f"{key.kernel[:8]} ({summary}, {key.arch}) {reason}"))
    print(f"{database.path}: {_counted(len(entries))}, {len(reasons)} stale")
    return list(reasons)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise Error("there is no such database", str(path))


def _counted(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"
