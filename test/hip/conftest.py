import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stub(tmp_path_factory):
    library = tmp_path_factory.mktemp("stub") / "hsa_stub.so"
    headers = Path(os.environ["ROCFUSE_TEST_HIP"], "include")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-isystem", headers]
    source = Path(__file__).with_name("hsa_stub.cpp")
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return library
