"""Whatever the saved form gains, an export must print it or refuse it."""

import dataclasses
import re
import typing
from pathlib import Path

import pytest
from support.exports import TYPES
from support.stored_models import RELEASE, SAMPLES

import rocfuse
from rocfuse.export import buffers, coverage, extents, host
from rocfuse.export.project import export
from rocfuse.runtime.format import manifest, template
from rocfuse.runtime.shapes import resolving, workspace
from rocfuse.runtime.stacks import FIRST_BYTES
from rocfuse.types import limits
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.atoms import FUNCTIONS


def classes_in(hint):
    if dataclasses.is_dataclass(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from classes_in(argument)


def test_every_field_is_printed_or_not_needed_or_refused():
    """If this fails, teach rocfuse/export the new field, or list it in `coverage.REFUSED`."""
    waiting, seen = [manifest.Manifest], set()
    while waiting:
        seen.add(kind := waiting.pop())
        tables = coverage.PRINTED, coverage.NOT_NEEDED, coverage.REFUSED
        printed, spare, refused = (table.get(kind, "").split() for table in tables)
        hints = typing.get_type_hints(kind)
        assert sorted(printed + spare + refused) == sorted(hints), kind
        waiting += {x for name in printed for x in classes_in(hints[name])} - seen
    assert seen == coverage.PRINTED.keys()


def test_c_has_every_role_control_function_and_element_type():
    assert {*typing.get_args(manifest.Role)} == {*buffers.ROLES}
    assert typing.get_args(typing.get_type_hints(template.Control)["kind"]) == (*host.CONTROLS,)
    assert (*FUNCTIONS,) == extents.FUNCTIONS
    assert {buffers.element_name(x) for x in DType} == {f"ROCFUSE_{x}" for x in TYPES}


def test_c_has_pythons_limits():
    text = "".join(x.read_text() for x in Path(coverage.__file__).with_name("c").glob("rocfuse.*"))
    pattern = r"#define (\w+) \(?(?:INT64_C\()?(\d+)\)?(?: << (\d+)\))?\n"
    defined = {name: int(n) << int(shift or 0) for name, n, shift in re.findall(pattern, text)}
    assert defined.items() >= {
        ("ROCFUSE_MAX_RANK", limits.MOST_AXES),
        ("MOST_TENSOR_BYTES", limits.MOST_TENSOR_BYTES),
        ("MOST_STEPS", resolving.MOST_REPEATS),
        ("TENSOR_ALIGNMENT", manifest.ALIGNMENT),
        ("WORKSPACE_ALIGNMENT", workspace.ALIGNMENT),
        ("FIRST_STACK_BYTES", FIRST_BYTES),
    }


def test_a_field_that_is_not_printed_is_refused_unless_it_has_its_default(tmp_path, monkeypatch):
    program, printed = rocfuse.load(RELEASE / "dynamic.rocfuse"), coverage.PRINTED
    monkeypatch.setitem(printed, template.Stage, printed[template.Stage].replace("reads", ""))
    export(program, tmp_path / "first", "m")
    monkeypatch.setitem(printed, template.Dispatch, "variants")
    with pytest.raises(rocfuse.Error, match=r"C has no form for its Dispatch\.results"):
        export(program, tmp_path / "second", "m")
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize("name", SAMPLES)
def test_every_released_program_exports(name, tmp_path):
    program = rocfuse.load(RELEASE / f"{name}.rocfuse", SAMPLES[name].parameters())
    export(program, tmp_path, "m")
    source = (tmp_path / "m_model.c").read_text()
    assert all(f'{{"{launch.kernel}", ' in source for launch in program.manifest.launches)
