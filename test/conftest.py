"""Which tests run, and a cache and tuning database of its own for each of them."""

import gc
import os
import shutil
import tempfile
import uuid
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

from rocfuse.storage.cache import Cache

_ROOT = pytest.StashKey[Path]()
QUICK_CASES = 2


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip slow tests, and sample sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    left_out, sweeps = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            left_out.add(item)
        elif item.get_closest_marker("sweep"):
            sweeps[item.parent, item.originalname].append(item)
    for cases in sweeps.values():
        # A hash picks the same cases on every run, and does not favour the first target or type.
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))
        left_out.update(cases[QUICK_CASES:])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """The garbage collector would otherwise go over PyTorch and every test again and again."""
    gc.freeze()


def pytest_configure(config):
    """Here, so that it holds for collection and for fixtures that tests share."""
    root = config.stash[_ROOT] = Path(tempfile.mkdtemp(prefix="rocfuse-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(root, ignore_errors=True))
    os.environ["ROCFUSE_CACHE_DIR"] = str(root / "shared")


@pytest.fixture(autouse=True)
def _own_folder(request):
    folder = request.config.stash[_ROOT] / uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCFUSE_CACHE_DIR", str(folder))
        if "cache_folder" not in request.fixturenames:
            # A hit would hide a change that the test makes to the compiler between two compiles.
            patch.setattr(Cache, "read", lambda cache, key: None)
        # Saving a file while the tests run must not fail them.
        patch.setattr("rocfuse.storage.cache.source_was_edited", lambda: False)
        yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cache_folder(_own_folder):
    """The test's own ROCFUSE_CACHE_DIR, which does not exist yet. Asking for it allows hits."""
    return _own_folder
