"""The checks of `benchmarks/models.py --verify`: real models, compiled and simulated.

They are read from the folder that ROCFUSE_TEST_MODELS names, which benchmarks/export_models.py
fills.
"""

import os
from pathlib import Path

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from real_models import MODELS, TOLERANCE, verified
    from tables import GFX_TARGETS

pytestmark = pytest.mark.large


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("arch", GFX_TARGETS)
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_a_model_compiles_without_scratch_and_matches_onnxruntime(model, arch, dtype):
    if "ROCFUSE_TEST_MODELS" not in os.environ:
        pytest.skip("set ROCFUSE_TEST_MODELS to a folder made by benchmarks/export_models.py")
    found = verified(model, Path(os.environ["ROCFUSE_TEST_MODELS"]), arch, dtype)
    assert found["problems"] == []
