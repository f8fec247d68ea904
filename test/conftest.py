"""No test sees the user's cache and tuning database, nor what another test left in them."""

import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from rocfuse.storage.cache import Cache

_ROOT = pytest.StashKey[Path]()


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
