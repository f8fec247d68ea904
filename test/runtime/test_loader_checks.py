"""What `load` refuses in a compiled Program's file, although every checksum is right."""

import json
import struct
import zipfile

import pytest
from support.archives import compiled_layers, edited, members_of, write_members

import rocfuse
from rocfuse.support import zips


@pytest.fixture(params=["gfx942", "sm_90"])
def path(request, tmp_path):
    compiled_layers(request.param).save(tmp_path / "model.rocfuse")
    return tmp_path / "model.rocfuse"


def refusal(path, members):
    write_members(path, members)
    with pytest.raises(rocfuse.Error) as caught:
        rocfuse.load(path)
    assert caught.value.where == str(path)
    return caught.value.message


def test_launches_must_fit_their_kernels_and_each_other(path):
    members = members_of(path)
    program = json.loads(members["manifest.json"])["program"]
    launches = program["launches"]
    (*read, a), (_, b), (_, c) = (launch["args"] for launch in launches[:3])
    taken, grid = program["buffers"][b]["offset"], tuple(launches[0]["grid"])
    for keys, value, message in [
        (("launches", 0, "args"), [read[0], a], "has 2 arguments, but its kernel needs 3"),
        (("launches", 0, "args", 0), 4096, "has the integer 4096 where its kernel needs a buffer"),
        (
            ("launches", 0, "grid"),
            [9, 1, 1],
            f"has the grid (9, 1, 1), but its kernel needs {grid}",
        ),
        (("launches", 0, "block"), [7, 1, 1], "has the block (7, 1, 1), but its kernel needs"),
        (("buffers", "y", "type", "shape"), [4, 23], "368 bytes in 'y', but its kernel needs 384"),
        (("buffers", "x", "type", "dtype"), "f16", "128 bytes in 'x', but its kernel needs 256"),
        (("buffers", c, "offset"), taken, f"launch 2 writes {c!r} over {b!r}, which is in use"),
        (("launches", 3, "args"), [b, "y", "y"], "once, after its inputs"),
        (("launches", 3, "args"), [b, "y", c], "once, after its inputs"),
        (("launches",), launches[1:], f"launch 0 reads {a!r} before any launch writes it"),
    ]:
        assert message in refusal(path, edited(members, ("program", *keys), value))
    assert "the file has weights" in refusal(path, edited(members, ["has_parameters"], False))


def test_a_binary_must_be_whole_and_the_kernel_s_own(path):
    members = members_of(path)
    name = "kernels/0/cubin" if members["kernels/0/cubin"] else "kernels/0/code"
    image = members[name]
    [sections] = struct.unpack_from("<Q", image, 40)

    def with_number(at, number):
        return image[:at] + struct.pack("<Q", number) + image[at + 8 :]

    for damaged, message in [
        (image[:40], "is too short for its header"),
        (image[:-1], "is too short for a table"),
        (with_number(32, 2**63), "is too short for a table"),
        (with_number(sections + 64 + 32, 2**40), "is too short for a section"),
    ]:
        assert message in refusal(path, members | {name: damaged})
    swapped = members | {"kernels/0/code": members["kernels/1/code"]}
    assert " the kernel" in refusal(path, swapped)


def test_a_code_object_must_match_the_target_and_the_lds(tmp_path):
    compiled_layers("gfx942").save(path := tmp_path / "model.rocfuse")
    members = members_of(path)
    assert "is for gfx942, not gfx950" in refusal(
        path, edited(members, ("program", "arch"), "gfx950")
    )
    more = edited(members, ("program", "launches", 1, "dynamic_lds_bytes"), 64)
    assert "has 64 bytes of LDS, but its kernel needs 0" in refusal(path, more)


def test_the_zip_cannot_hide_or_inflate_members(path, monkeypatch):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as sink:
        sink.writestr("padding", bytes(8 << 20))
    monkeypatch.setattr(zips, "MAX_MEMBER_BYTES", 1 << 20)
    with pytest.raises(rocfuse.Error, match="unpack to more than 64 times"):
        rocfuse.load(path)
    with zipfile.ZipFile(path, "a") as sink, pytest.warns(UserWarning, match="Duplicate"):
        sink.writestr("kernels/0/code", b"other")
    with pytest.raises(rocfuse.Error, match="two members have one name"):
        rocfuse.load(path)


@pytest.mark.parametrize("source", [None, 0, b"model.rocfuse", "a\0b"])
def test_what_is_no_path_is_refused(source):
    with pytest.raises(rocfuse.Error, match="path"):
        rocfuse.load(source)


@pytest.mark.parametrize("method", ["code_object", "weight"])
def test_what_is_no_name_is_refused(method):
    with pytest.raises(rocfuse.Error, match=r"no \w+( buffer)? \[\]"):
        getattr(compiled_layers("gfx942"), method)([])
