"""The tuning database: which entry stands, and what is never overwritten."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import rocfuse
from rocfuse.storage.database import Database, default_path
from rocfuse.storage.lookups import Lookups, still_holds
from rocfuse.storage.records import Entry, Key, Trial, TunedKernel, winner
from rocfuse.support.version import generator_version

KERNEL = TunedKernel("digest", "exact", False, "summary", "source")
KEY = Key("digest", "gfx942", 304, 64, generator_version())


def trial(config, seconds=0.0, spread=0.0, status="passed", device="card", key=KEY):
    return Trial(key, device, config, status, seconds, spread)


def modelled(config, seconds=1.0, recorded=2e9):
    return Entry(KEY, "modelled", "simulator", config, seconds, "default", 2.0, recorded)


def fill(path, *records):
    with Database(path, writable=True) as database:
        for record in records:
            if isinstance(record, Trial):
                database.record(KERNEL, record, "default")
            else:
                database.offer(KERNEL, record)
    return path


def answer():
    return next(((x.origin, x.config) for x in Lookups().find("gfx942", "digest")), None)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([trial("a", 99)], "default"),
        ([trial("a", 97)], "a"),
        ([trial("a", 90, spread=4)], "default"),
        ([trial("a", 90, spread=4), trial("b", 95)], "b"),
        ([trial("a", 1, status="wrong"), trial("b", 50), trial("c", 60)], "b"),
    ],
)
def test_a_winner_beats_the_default_by_more_than_noise(others, expected):
    assert winner([trial("default", 100, 0.1), *others], "default").config == expected


MEETINGS = {
    "measured beats modelled": ([trial("default", 9)], [modelled("m")], ("measured", "default")),
    "the better model stands": ([modelled("m", 1)], [modelled("n", 1.5, 3e9)], ("modelled", "m")),
    "trials are pooled": (
        [trial("default", 9), trial("a", 5)],
        [trial("default", 9), trial("b", 7)],
        ("measured", "a"),
    ),
    "a failure anywhere bars a config": (
        [trial("default", 9), trial("a", 5), trial("b", 7)],
        [trial("a", status="wrong")],
        ("measured", "b"),
    ),
    "even on another product": (
        [trial("default", 9), trial("a", 5)],
        [trial("a", status="hung", device="other")],
        ("measured", "default"),
    ),
    "and a modelled one": ([modelled("m")], [trial("m", status="wrong")], None),
}


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize("order", [1, -1])
def test_merging_gives_the_same_in_either_order(tmp_path, meeting, order):
    *sides, expected = MEETINGS[meeting]
    ours, theirs = sides[::order]
    fill(None, *ours)
    with Database(writable=True) as database, Database(fill(tmp_path / "a", *theirs)) as other:
        database.merge(other)
        assert database.merge(other) == 0
    assert answer() == expected


def test_times_from_different_products_are_not_compared():
    fill(None, trial("default", 9), trial("a", 1))
    fill(None, trial("default", 20, device="slower"), trial("b", 15, device="slower"))
    assert answer() == ("measured", "b")


def test_a_failure_on_another_product_leaves_the_runner_up():
    fill(None, trial("default", 9), trial("a", 5), trial("b", 7))
    fill(None, trial("a", status="hung", device="simulator"))
    assert answer() == ("measured", "b")


def test_a_backup_that_fails_leaves_no_file(tmp_path):
    with Database(fill(tmp_path / "a", trial("a", 1))) as database:
        pass
    with pytest.raises(rocfuse.Error):
        database.back_up(tmp_path / "backup")
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize("other", [{"kernel": "x"}, {"arch": "gfx950"}, {"wave_size": 32}])
def test_the_kernel_and_the_card_count(other):
    fill(None, trial("a", 1, key=replace(KEY, **other)))
    assert answer() is None


OLDEST, OLD = (replace(KEY, generator=name) for name in ("oldest", "old"))
OLD_SEARCH = trial("default", 9, key=OLD), trial("a", 5, key=OLD)
UPGRADES = {
    "a winner stays": ([*OLD_SEARCH], "a"),
    "so does a default that was measured to be best": ([OLD_SEARCH[0]], "default"),
    "a search that is cut short does not displace it": ([*OLD_SEARCH, trial("default", 8)], "a"),
    "a shorter time does": ([*OLD_SEARCH, trial("default", 4)], "default"),
    "it can lose when tried again": ([*OLD_SEARCH, trial("b", 7), trial("a", 8)], "b"),
    "or fail": ([*OLD_SEARCH, trial("a", status="spills")], None),
    "another device is not compared": ([*OLD_SEARCH, trial("b", 7, device="slower")], "b"),
    "a model does not displace it": ([*OLD_SEARCH, modelled("m")], "a"),
    "a modelled winner stays": ([replace(modelled("m"), key=OLD)], "m"),
    "until it is modelled again": ([replace(modelled("m"), key=OLD), modelled("n", 1.5)], "n"),
    "a default that was only modelled does not": ([replace(modelled("default"), key=OLD)], None),
    "what has lost does not come back": (
        [trial("z", 1, key=OLDEST), *OLD_SEARCH, trial("z", 6, key=OLD)],
        "a",
    ),
    "what has failed can win later": ([trial("a", status="wrong", key=OLDEST), *OLD_SEARCH], "a"),
}


@pytest.mark.parametrize("upgrade", UPGRADES)
def test_entries_of_other_code_generators(upgrade):
    records, expected = UPGRADES[upgrade]
    fill(None, *records)
    found = answer()
    assert (found and found[1]) == expected


def test_a_compile_takes_the_entries_of_one_card_the_last_measured():
    fill(None, trial("a", 1))
    fill(None, trial("b", 1, key=replace(KEY, kernel="another", compute_units=228)))
    assert answer() is None and Lookups().find("gfx942", "another")[0].config == "b"


def test_answers_hold_until_an_entry_that_was_asked_for_changes():
    lookups = Lookups()
    assert lookups.find("gfx942", "digest") == [] and not default_path().parent.exists()
    fill(None, trial("a", 1, key=replace(KEY, kernel="another")))
    assert still_holds(lookups.answers)
    fill(None, trial("a", 1))
    assert not still_holds(lookups.answers)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def zero_the_last_page(path):
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))


HARMS = {
    "newer": (lambda p: execute(p, "PRAGMA user_version = 2"), "schema version 2.*upgrade"),
    "another program's": (lambda p: execute(p, "PRAGMA application_id = 7"), "not one of"),
    "one byte": (lambda p: p.write_bytes(b"x"), "damaged"),
    "text": (lambda p: p.write_bytes(b"text " * 999), "damaged"),
    "truncated": (lambda p: p.write_bytes(p.read_bytes()[:9000]), "damaged"),
    "a lost page": (zero_the_last_page, "damaged"),
    "a lost table": (lambda p: execute(p, "DROP TABLE entries"), "damaged"),
    "a wrong type": (lambda p: execute(p, "UPDATE entries SET seconds = 'fast'"), "damaged"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_or_newer_database_is_left_as_it_is(harm):
    damage, message = HARMS[harm]
    fill(None, trial("a", 1))
    damage(default_path())
    before = default_path().read_bytes()
    with pytest.warns(UserWarning, match=f"{message}.*untuned"):
        assert answer() is None
    with pytest.raises(rocfuse.Error, match=message):
        Database(writable=True)
    assert default_path().read_bytes() == before
