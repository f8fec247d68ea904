import pytest

from rocfuse import Error
from rocfuse.lowering import toolchain


def test_rocm_is_used_only_if_it_has_both_parts(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    linker, library = tmp_path / "llvm/bin/ld.lld", tmp_path / "amdgcn/bitcode/ocml.bc"
    for part in (linker, library):
        assert toolchain.rocm_tools().linker[0].endswith("iree-lld")
        part.parent.mkdir(parents=True)
        part.touch()
    assert toolchain.rocm_tools() == toolchain.RocmTools((str(linker),), library.parent)


def test_missing_tools_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "_inside_package", lambda *_: None)
    with pytest.raises(Error, match="set ROCM_PATH, or install iree-base-compiler"):
        toolchain.rocm_tools()
    with pytest.raises(Error, match="cuda extra"):
        toolchain.cuda_toolkit()
