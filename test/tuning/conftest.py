import json

import pytest
from support import scripted_gpu

import rocfuse
from rocfuse.checking.selftest.graphs import graph, single
from rocfuse.tools.main import main
from rocfuse.tuning import examiner


@pytest.fixture(scope="session")
def product():
    """The text of a model that the scripted GPU can run."""
    square = f"{scripted_gpu.SIDE}x{scripted_gpu.SIDE}xf16"
    return str(graph(single("hip.matmul"), square, square))


@pytest.fixture(scope="session")
def prepared(product, tmp_path_factory):
    """Its quick space, as a bundle."""
    path = tmp_path_factory.mktemp("bundle") / "candidates.zip"
    rocfuse.tune(product, "gfx942", prepare=path)
    return path


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Call it with what the next candidates are to do. A number is a right one's microseconds."""
    path = tmp_path / "script.json"
    monkeypatch.setenv(scripted_gpu.SCRIPT, str(path))
    monkeypatch.setattr(examiner, "WORKER", scripted_gpu.COMMAND)

    def write(*steps):
        path.write_text(json.dumps([[x, 1] if isinstance(x, str) else ["right", x] for x in steps]))

    return write


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(list(map(str, words))), *capfd.readouterr())
