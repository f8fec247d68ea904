"""The front ends share their vocabulary, and nothing else of each other's."""

import re
from pathlib import Path

import pytest

import rocfuse.frontends

ROOT = Path(rocfuse.frontends.__file__).parent
READERS = {"aten", "onnx", "tosa"}


@pytest.mark.parametrize("package", [*sorted(READERS), "open_extents", "vocabulary"])
def test_no_package_imports_another_format_s_reader(package):
    text = "".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
    imported = set(re.findall(r"rocfuse\.frontends(?:\.| import )(\w+)", text))
    assert imported and imported & READERS <= {package}
