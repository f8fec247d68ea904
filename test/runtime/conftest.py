import pytest
from support.fake_driver import FakeDriver


@pytest.fixture
def fake_driver():
    return FakeDriver()


@pytest.fixture
def gpu(monkeypatch, fake_driver):
    """What Programs run on. A module that needs another driver overrides `fake_driver`."""
    monkeypatch.setattr("rocfuse.runtime.program.open_driver", lambda name, number: fake_driver)
    yield fake_driver
    assert fake_driver.faults == []
