# ruff: noqa: F821  (lit provides `config`)
import atexit
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import lit.formats

here = Path(__file__).parent

config.name = "rocfuse"
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(here)

config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
if "PYTHONPATH" in os.environ:
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
# The user's cache and tuning database must not decide what a test sees.
cache = tempfile.mkdtemp(prefix="rocfuse-lit-")
atexit.register(shutil.rmtree, cache, ignore_errors=True)
config.environment["ROCFUSE_CACHE_DIR"] = cache
config.substitutions += [
    (r"\bFileCheck\b", "filecheck"),
    ("%python", sys.executable),
    # lit's shell has a `not` of its own, but inside a pipeline it looks for a program.
    (r"(?<![\w./=-])not(?= )", f"{sys.executable} {here / 'negate.py'}"),
]
