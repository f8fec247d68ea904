"""The tree of parts, in which repeated layers are folded."""

from dataclasses import replace

import pytest
from support import control_flow
from support.named_models import chain

import rocfuse
from rocfuse.explain.parts import DEEPEST_SCOPE, parts_of
from rocfuse.explain.records import read_report
from rocfuse.explain.repeats import Run, runs_in


@pytest.fixture(scope="module")
def one():
    return read_report(rocfuse.compile(chain("only")).report())


def sketch(part):
    """A repeat is spelled by its first copy."""
    if part.kind == "repeat":
        return f"{part.label} x{len(part.children)}<{sketch(part.children[0])}>"
    inside = ", ".join(map(sketch, part.children))
    return f"{part.label}({inside})" if inside else part.label or "?"


def folded(one, places, stored=()):
    """Each launch is one op. Its kind is the end of its place, and `-kind` has no place."""
    [op], [launch] = one.graph.ops, one.launches
    ops = [
        replace(op, id=str(n), name=x.split("/")[-1], place=None if x[0] == "-" else x)
        for n, x in enumerate([*places, *stored])
    ]
    launches = [replace(launch, source_ops=(x.id,), stored_ops=(x.id,)) for x in ops[: len(places)]]
    if stored:
        launches[0] = replace(launches[0], stored_ops=tuple(x.id for x in ops[len(places) :]))
    model = parts_of(replace(one, graph=replace(one.graph, ops=ops), launches=launches))
    assert sorted(model.launches()) == list(range(len(places)))
    return sketch(model)


def test_runs_come_longest_first_and_in_their_shortest_period():
    assert runs_in("xabababababy")[:2] == [Run(1, 2, 5), Run(1, 4, 2)]
    assert runs_in("abcabd") == runs_in("aa") == runs_in("") == []


def test_numbered_scopes_are_a_repeat_and_may_nest(one):
    blocks = [f"/net/up.{i}/block.{j}/{op}" for i in range(2) for j in range(3) for op in "AB"]
    expected = "(In, up.* x2<up.0/block.* x3<block.0(A, B)>>)"
    assert folded(one, ["/net/In", *blocks]) == expected


def test_layers_that_run_side_by_side_are_told_apart_by_name(one):
    places = [f"/branch.{i}/{op}" for op in "ABC" for i in range(4)]
    assert folded(one, places) == "(branch.* x4<branch.0(A, B, C)>)"


def test_a_module_that_is_called_again_is_a_repeat(one):
    calls = ["", "_1", "_2"]
    places = [f"/shared/{x}" for n in calls for x in (f"attention{n}/A", f"ffn{n}/B")]
    assert folded(one, ["In", *places]) == "(In, shared x3<1 of 3(attention/A, ffn/B)>)"


def test_repeats_are_found_without_names_and_may_nest(one):
    layer = ["-a", "-b"] * 2 + ["-c"]
    expected = "(?, block x3<1 of 3(block x2<1 of 2(?, ?)>, ?)>, ?)"
    assert folded(one, ["-in", *layer * 3, "-out"]) == expected


def test_unlike_steps_are_no_repeat(one):
    assert folded(one, ["/net.0/A", "/net.1/B"]) == "(net.0/A, net.1/B)"


def test_dots_part_a_name_but_a_file_has_no_scopes(one):
    assert folded(one, ["a.b.0.x", "a.b.0.y", "a.z"]) == "(b.0(x, y), z)"
    assert folded(one, ["models/a.mlir:1:2", "models/a.mlir:3:4"]) == "(?, ?)"


def test_a_launch_for_many_scopes_lies_around_them(one):
    places, stored = ["/net/a/fc/G", "/net/a/C", "/Out"], [f"/net/{x}/Add" for x in "abcd"]
    assert folded(one, places, stored) == "(net(G, a/C), Out)"


def test_a_very_deep_name_is_not_split_to_its_end(one):
    text = folded(one, ["a/" * depth + f"op{depth}" for depth in range(0, 3000, 5)])
    assert 1 < text.count("(") <= DEEPEST_SCOPE


def test_branches_and_loops_are_parts():
    explained = read_report(rocfuse.compile(control_flow.nested_loops()[0]).report())
    [outer] = [part for part in parts_of(explained).children if part.children]
    [inner] = [part for part in outer.children if part.children]
    assert outer.kind == inner.kind == "loop"
    ids = {id for n in inner.launches() for id in explained.launches[n].source_ops}
    assert {explained.ops[id].name for id in ids} >= {"hip.add", "hip.neg"}
