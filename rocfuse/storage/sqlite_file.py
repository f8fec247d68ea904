"""The tuning database as a file: its schema, and opening it without ever harming it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rocfuse.support.errors import Error

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"rocf")
_LOCK_SECONDS = 60.0

KEY_COLUMNS = "kernel, arch, compute_units, wave_size, generator"
_KEY = """kernel TEXT NOT NULL REFERENCES kernels, arch TEXT NOT NULL,
    compute_units INTEGER NOT NULL, wave_size INTEGER NOT NULL, generator TEXT NOT NULL"""
_TABLES = (
    """CREATE TABLE kernels (digest TEXT PRIMARY KEY, numerics TEXT NOT NULL,
    plain_abi INTEGER NOT NULL, summary TEXT NOT NULL, source TEXT NOT NULL,
    scope TEXT NOT NULL)""",
    f"""CREATE TABLE trials ({_KEY}, device TEXT NOT NULL, config TEXT NOT NULL,
    status TEXT NOT NULL, seconds REAL NOT NULL, spread REAL NOT NULL, detail TEXT NOT NULL,
    PRIMARY KEY ({KEY_COLUMNS}, device, config))""",
    f"""CREATE TABLE entries ({_KEY},
    origin TEXT NOT NULL CHECK (origin IN ('measured', 'modelled')), device TEXT NOT NULL,
    config TEXT NOT NULL, seconds REAL NOT NULL, default_config TEXT NOT NULL,
    default_seconds REAL NOT NULL, recorded REAL NOT NULL, PRIMARY KEY ({KEY_COLUMNS}))""",
)
_REFUSALS_TO_WRITE = (
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
)


class Inaccessible(Error):
    """Nothing is known to be wrong with the database, but its folder is read-only or full."""


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns SQLite's failures into Errors."""
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as problem:
        code = getattr(problem, "sqlite_errorcode", 0) & 0xFF
        if code in _REFUSALS_TO_WRITE:
            raise Inaccessible(f"cannot use the tuning database: {problem}", str(path)) from None
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise Error("another process keeps the tuning database locked", str(path)) from None
        raise damaged(path, str(problem)) from None
    except OSError as problem:
        message = f"cannot use the tuning database: {problem.strerror}"
        raise Inaccessible(message, str(path)) from None


def damaged(path: Path, why: str) -> Error:
    return Error(f"the tuning database is damaged ({why}); move it away to start anew", str(path))


@contextmanager
def transaction(connection: sqlite3.Connection, *, writes: bool) -> Iterator[None]:
    """A writer takes its lock first, since one that asks midway can only fail."""
    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    with connection:
        yield


def connect(path: Path, *, writable: bool) -> sqlite3.Connection:
    """A reader of a database that has not been made yet sees empty tables."""
    with explained(path):
        if writable:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            return _empty()
        # A reader asks to write too, since it may have to undo what a killed writer began.
        address = f"{path.absolute().as_uri()}?mode={'rwc' if writable else 'rw'}"
        connection = sqlite3.connect(address, _LOCK_SECONDS, isolation_level=None, uri=True)
        try:
            with transaction(connection, writes=writable):
                is_blank = _vet(connection, path)
                if writable:
                    _stamp(connection, is_blank)
        except BaseException:
            connection.close()
            raise
        if is_blank and not writable:
            connection.close()
            return _empty()
        return connection


def _empty() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    _stamp(connection, is_blank=True)
    return connection


def _vet(connection: sqlite3.Connection, path: Path) -> bool:
    """Refuses any file but a sound one of our schema, and says whether it is still blank."""

    def pragma(name: str) -> object:
        return connection.execute(f"PRAGMA {name}").fetchone()[0]

    # SQLite takes a file of one byte for an empty one, and would write over it.
    if path.stat().st_size == 0:
        return True
    if pragma("application_id") != _APPLICATION_ID:
        raise damaged(path, "it is not one of rocfuse's")
    if (version := pragma("user_version")) != SCHEMA_VERSION:
        raise Error(
            f"the tuning database has schema version {version}, and this rocfuse knows only "
            f"{SCHEMA_VERSION}; upgrade rocfuse, or set ROCFUSE_CACHE_DIR to another folder",
            str(path),
        )
    if (complaint := pragma("quick_check(1)")) != "ok":
        raise damaged(path, " ".join(str(complaint).split()))
    with closing(_empty()) as model:
        for table in ("kernels", "trials", "entries"):
            _require_like(connection, model, table, path)
    return False


def _require_like(
    connection: sqlite3.Connection, model: sqlite3.Connection, table: str, path: Path
) -> None:
    """SQLite lets any column hold any value, and older versions have no strict tables."""
    columns = model.execute(f"PRAGMA table_info({table})").fetchall()
    if connection.execute(f"PRAGMA table_info({table})").fetchall() != columns:
        raise damaged(path, f"the table '{table}' is not as it should be")
    misfits = " OR ".join(f"typeof({name}) != '{kind.lower()}'" for _, name, kind, *_ in columns)
    if connection.execute(f"SELECT 1 FROM {table} WHERE {misfits}").fetchone():
        raise damaged(path, f"the table '{table}' has a value of the wrong type")


def _stamp(connection: sqlite3.Connection, is_blank: bool) -> None:
    """Set up the schema. This always writes, so that a full disk is found before any work."""
    for table in _TABLES if is_blank else ():
        connection.execute(table)
    connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
