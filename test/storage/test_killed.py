"""Eight processes share a tuning database and a cache, and are killed at random moments."""

import random
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import rocfuse
from rocfuse.storage.cache import Cache
from rocfuse.storage.database import Database

WRITER = """
import hashlib, itertools, sys
from rocfuse.storage.cache import Cache
from rocfuse.storage.database import Database
from rocfuse.storage.records import Key, Trial, TunedKernel

for number in itertools.count():
    own, shared = (hashlib.sha256(f"{x} {number}".encode()).hexdigest() for x in (sys.argv[1], ""))
    with Cache() as cache:
        for key in (own, shared):
            cache.write(key, [memoryview(key.encode() * 1000)])
        assert cache.read(shared) == shared.encode() * 1000
    trial = Trial(Key(own, "gfx942", 304, 64, "version"), "card", "config", "passed", 1e-6)
    with Database(writable=True) as database:
        database.record(TunedKernel(own, "exact", False, "", ""), trial, default="config")
    sys.stdout.write(f"{own} {shared}\\n")
    sys.stdout.flush()
"""


def killed_at_random(script, arguments, chance, longest):
    """All that the processes printed. Each is left alone until it has printed a line."""
    with ExitStack() as running:
        processes = []
        for argument in arguments:
            command = [sys.executable, "-c", script, str(argument)]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        lines = [process.stdout.readline() for process in processes]
        for process in chance.sample(processes, len(processes)):
            time.sleep(chance.uniform(0, longest))
            assert process.poll() is None
            process.kill()
        return lines + [line for process in processes for line in process.stdout]


@pytest.mark.slow
def test_no_committed_entry_is_lost(cache_folder):
    chance, lines = random.Random(0), []
    for turn in range(2):
        lines += killed_at_random(WRITER, [(turn, n) for n in range(8)], chance, 0.05)
    committed = [line.split() for line in lines]
    with Database() as database:
        assert {entry.key.kernel for entry in database.entries()} >= {own for own, _ in committed}
    cache = Cache()
    present = {path.name for path in cache.folder.glob("[!.]*")}
    assert present >= {key for keys in committed for key in keys}
    assert all(cache.read(key) == key.encode() * 1000 for key in present)


TEXT = """func.func @main_graph(%ctx: !hip.context, %x: {0}) -> {0} {{
  %e = tensor.empty() : {0}
  %y = hip.neg(%ctx) ins(%x : {0}) outs(%e : {0}) : {0}
  return %y : {0}
}}"""

COMPILER = f"""
import itertools, rocfuse
for size in itertools.count(1):
    rocfuse.compile({TEXT!r}.format(f"tensor<{{size}}xf32>"))
    print(size, flush=True)
"""


@pytest.mark.large
def test_compiles_that_are_killed_leave_only_right_programs(cache_folder, monkeypatch):
    most = max(map(int, killed_at_random(COMPILER, range(8), random.Random(0), 0.5)))
    texts = [TEXT.format(f"tensor<{size}xf32>") for size in range(1, most + 3)]
    expected = [rocfuse.compile(text, cache=False).manifest for text in texts]
    assert [rocfuse.compile(text).manifest.kernels for text in texts[most:]] == [
        manifest.kernels for manifest in expected[most:]
    ]
    monkeypatch.setattr("rocfuse.driver.pipeline.build", None)
    assert [rocfuse.compile(text).manifest.kernels for text in texts] == [
        manifest.kernels for manifest in expected
    ]
