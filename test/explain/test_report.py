"""What `Program.report()` says about the compiler's decisions."""

import json
from dataclasses import replace

import pytest
from support.graphs import graph
from support.named_models import chain

import rocfuse
from rocfuse.explain.records import read_report
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.fusion.plan import Reason
from rocfuse.runtime.report import report as report_of


def layers(b, x, w):
    for _ in range(2):
        x = b.op("hip.tanh", b.op("hip.matmul", x, w))
    return x


def compiled(**options):
    return rocfuse.compile(graph(layers, "64x32xf16", "32x32xf16"), "gfx942", **options)


@pytest.fixture(scope="module")
def program():
    return compiled()


def test_the_graph_is_as_planned(program):
    planned = program.report()["graph"]
    assert [op["id"] for op in planned["ops"]] == ["matmul.0", "tanh.0", "matmul.1", "tanh.1"]
    assert planned["ops"][2] == {
        "id": "matmul.1",
        "name": "hip.matmul",
        "kind": "contraction",
        "place": None,
        "type": "64x32xf16",
        "inputs": [
            {"source": "tanh.0", "type": "64x32xf16"},
            {"source": "input:1", "type": "32x32xf16"},
        ],
    }
    assert planned["outputs"] == [{"source": "tanh.1", "type": "64x32xf16"}]


def test_launches_of_one_kernel_keep_their_own_ops(program):
    first, second = program.report()["launches"]
    assert first["kernel"] == second["kernel"]
    assert (first["source_ops"], first["stored_ops"]) == (["matmul.0", "tanh.0"], ["tanh.0"])
    assert (second["source_ops"], second["stored_ops"]) == (["matmul.1", "tanh.1"], ["tanh.1"])


def test_the_modelled_time_follows_from_the_figures_in_the_report():
    report = rocfuse.compile(graph(layers, "2048x2048xf16", "2048x2048xf16"), "gfx942").report()
    card, launch = report["product"], report["launches"][0]
    assert (launch["matrix_flops"], launch["matrix_dtype"]) == (2 * 2048**3, "f16")
    assert launch["instructions"] >= 2048**2
    matrix = launch["matrix_flops"] / card["matrix_tflops_by_dtype"]["f16"] / 1e6
    vector = 2 * launch["instructions"] / card["vector_tflops"] / 1e6
    assert launch["modelled_us"] == pytest.approx(card["launch_us"] + matrix + vector, abs=1e-3)
    assert launch["modelled_bound"] == "arithmetic"

    kernel = report["kernels"][launch["kernel"]]
    by_registers = 512 // (-(-kernel["vgprs"] // 8) * 8)
    by_lds = 65536 // kernel["lds_bytes"] * launch["block"][0] // 64 // 4
    assert kernel["occupancy"] == min(by_registers, by_lds) < card["most_occupancy"]


def test_a_weight_that_two_launches_read_counts_once():
    model = chain("a", "b", "c")
    model.graph.node[2].input[1] = "w0"
    report = rocfuse.compile(model).report()
    explained = read_report(report)
    assert report["weight_bytes"] == explained.weight_bytes(explained.launches) == 2 * 8 * 8 * 4
    assert explained.weight_bytes(explained.launches[::2]) == 8 * 8 * 4
    assert {(launch["stage"], launch["body"]) for launch in report["launches"]} == {(0, None)}


def test_every_unfused_edge_has_a_reason():
    edges = compiled(fusion="none").report()["unfused"]
    assert [(edge["producer"], edge["consumer"]) for edge in edges] == [
        ("matmul.0", "tanh.0"),
        ("tanh.0", "matmul.1"),
        ("matmul.1", "tanh.1"),
    ]
    assert {(e["reason"], e["explanation"]) for e in edges} == {("disabled", Reason.DISABLED.value)}


def test_the_report_is_the_same_data_every_time(program, tmp_path):
    program.save(tmp_path / "saved.rocfuse")
    saved = rocfuse.load(tmp_path / "saved.rocfuse").report()
    assert saved == program.report() == json.loads(json.dumps(compiled().report()))


def test_a_copy_has_no_ops_and_a_given_dispatch_is_its_own():
    module = graph(lambda b, x: [b.op("hip.exp", x)], "8xf32")
    Fuse("gfx942").run(module)
    [launch] = rocfuse.compile(module).report()["launches"]
    assert launch["source_ops"] == ["dispatch.0"]
    [launch] = rocfuse.compile(graph(lambda b, x: x, "8xf32")).report()["launches"]
    assert launch["source_ops"] == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda notes: {}, "holds no explanation"),
        (lambda notes: notes | {"product": 3}, "product cannot be 3"),
        (lambda notes: notes | {"launches": []}, "a launch lacks the field"),
        (lambda notes: notes | {"graph": notes["graph"] | {"ops": []}}, "unknown op 'matmul.0'"),
    ],
)
def test_a_damaged_explanation_is_refused(program, damage, message):
    manifest = replace(program.manifest, explanation=damage(program.manifest.explanation))
    with pytest.raises(rocfuse.Error, match=message):
        read_report(report_of(manifest))
