import importlib.util
import logging

import pytest

if importlib.util.find_spec("torch") is not None:
    import torch

    @pytest.fixture(autouse=True)
    def _fresh_start():
        torch.compiler.reset()
        torch.manual_seed(0)


class Log:
    """What the backend has said."""

    def __init__(self, captured):
        self._captured = captured

    def _messages(self, level):
        records = self._captured.records
        return [r.getMessage() for r in records if (r.name, r.levelno) == ("rocfuse.torch", level)]

    @property
    def warnings(self):
        return "\n".join(self._messages(logging.WARNING))

    @property
    def pieces(self):
        return len(self._messages(logging.INFO))


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "rocfuse.torch")
    return Log(caplog)
