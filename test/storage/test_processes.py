"""The cache as other processes and other machines see it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of, node

import rocfuse

WITHOUT_A_COMPILER = "import sys; sys.modules['flydsl'] = sys.modules['onnx'] = None\n"
HEAVY = "print(*sorted({'flydsl', 'onnx', 'google'} & sys.modules.keys()), end='.')"
COMMAND = f"""import sys
from rocfuse.tools.main import main
assert main(["compile", "model.onnx", "--arch=gfx942", "-o", "out.rocfuse"]) == 0
{HEAVY}"""
FUNCTION = f"import sys, rocfuse; rocfuse.compile('model.onnx').save('out.rocfuse'); {HEAVY}"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the package to edit, beside a model."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(Path(rocfuse.__file__).parent, folder / "rocfuse")
    weights = {"w": np.arange(1024, dtype=np.float32)}
    onnx.save(model_of([node("Add", "x w")], {"x": [1024]}, "y", weights), folder / "model.onnx")
    return folder


def python(folder, script, **settings):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | settings
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def is_a_hit(folder, script, **settings):
    done = python(folder, script, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1] == "."


@pytest.mark.slow
def test_a_hit_needs_no_compiler_and_gives_the_same_file(checkout):
    assert not is_a_hit(checkout, COMMAND, PYTHONHASHSEED="1")
    cold = (checkout / "out.rocfuse").read_bytes()
    for script in (COMMAND, FUNCTION):
        assert is_a_hit(checkout, script, PYTHONHASHSEED="2")
        assert (checkout / "out.rocfuse").read_bytes() == cold
    (checkout / "out.rocfuse").unlink()
    assert python(checkout, WITHOUT_A_COMPILER + COMMAND).returncode == 0
    assert (checkout / "out.rocfuse").read_bytes() == cold
    missed = python(checkout, WITHOUT_A_COMPILER + COMMAND.replace("gfx942", "gfx90a"))
    assert "rocfuse: error: compiling needs the MLIR bindings" in missed.stderr


@pytest.mark.slow
def test_an_edit_to_the_source_is_another_compiler(checkout, cache_folder):
    edit = "open('rocfuse/passes/simplify.py', 'a').write('# edited\\n')\n"
    assert not is_a_hit(checkout, FUNCTION)
    entries = set(cache_folder.rglob("*"))
    # What runs in this process is neither the old source nor the new, so it stores nothing.
    assert not is_a_hit(checkout, f"import rocfuse, time; time.sleep(0.02)\n{edit}{FUNCTION}")
    assert set(cache_folder.rglob("*")) == entries
    assert not is_a_hit(checkout, FUNCTION)
    assert is_a_hit(checkout, FUNCTION)


def test_a_full_disk_only_warns_and_leaves_no_partial_file(checkout, cache_folder):
    script = """import resource
from rocfuse.storage.cache import Cache, key_of
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
Cache().write(key_of(), [memoryview(bytes(2000))])"""
    done = python(checkout, script)
    assert done.returncode == 0
    assert "cannot write to the cache" in done.stderr
    assert not list((cache_folder / "cache").iterdir())
