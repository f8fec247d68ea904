"""These tests run on tinygrad's emulator, and are skipped unless there is a checkout of it."""

import pytest
from support.emulator.translation import why_unavailable


@pytest.fixture(autouse=True)
def _needs_tinygrad():
    if reason := why_unavailable():
        pytest.skip(reason)


@pytest.fixture(params=["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"])
def arch(request):
    return request.param
