import pytest

from rocfuse import Error
from rocfuse.lowering.codegen import toolchain


def test_rocm_is_used_only_without_the_tested_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    linker, library = tmp_path / "llvm/bin/ld.lld", tmp_path / "amdgcn/bitcode/ocml.bc"
    for part in (linker, library):
        part.parent.mkdir(parents=True)
        part.touch()
    tested = toolchain.rocm_tools()
    assert tested.linker[0].endswith("iree-lld") and "iree" in tested.bitcode.parts
    monkeypatch.setattr(toolchain, "_inside_package", lambda *_: None)
    assert toolchain.rocm_tools() == toolchain.RocmTools((str(linker),), library.parent)


def test_missing_tools_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "_inside_package", lambda *_: None)
    with pytest.raises(Error, match="install iree-base-compiler, or set ROCM_PATH"):
        toolchain.rocm_tools()
    with pytest.raises(Error, match="cuda extra"):
        toolchain.cuda_toolkit()
