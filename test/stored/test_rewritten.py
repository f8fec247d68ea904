"""Plans and tuning outlive a change to the rewrites. A release wrote the samples."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.onnx_models import on_onnxruntime
from support.stored_models import DECODERS, NARROWED, RELEASE, RESPELLED, REWRITTEN

import rocfuse
from rocfuse.checking.check import check, first_failure
from rocfuse.dialects import perf_config
from rocfuse.explain import plan_format
from rocfuse.explain.records import read_report
from rocfuse.storage.database import Database, default_path
from rocfuse.tuning.bundle import Bundle

FOLDER = RELEASE / "rewritten"
TUNED = json.loads((FOLDER / "tuned.json").read_text())
CHANGED = ("batch-norm", "finite-fill", "scatter")


def saved(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def altered(name, old, new):
    assert old in REWRITTEN[name].graph
    return replace(REWRITTEN[name], graph=REWRITTEN[name].graph.replace(old, new))


def groups_of(program):
    return [launch["source_ops"] for launch in program.report()["launches"]]


def assert_right(program, name):
    inputs = dict(zip(program.inputs, REWRITTEN[name].inputs()[0]))
    assert first_failure(check(program, inputs)) is None


def assert_as_onnxruntime(program, sample, tolerance=1e-6):
    inputs = dict(zip(program.inputs, sample.inputs()[0]))
    expected = on_onnxruntime(sample.model(), inputs)
    for ours, theirs in zip(program.run(inputs, "sim"), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


@pytest.fixture
def replay(tmp_path):
    def compiled(sample, plan):
        (path := tmp_path / "plan.json").write_text(json.dumps(plan))
        return sample.compile(plan=path)

    return compiled


@pytest.fixture
def aligned(replay):
    """The Program, and what the warning says."""

    def compiled(name, **changes):
        with pytest.warns(UserWarning, match="from another release") as caught:
            program = replay(REWRITTEN[name], saved(name) | changes)
        return program, str(caught[0].message)

    return compiled


def install_database(folder=FOLDER):
    default_path().parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / "tuning.db", default_path())


@pytest.mark.parametrize("name", CHANGED)
def test_an_unedited_plan_keeps_its_one_kernel(aligned, name):
    program, _ = aligned(name)
    assert len(groups_of(program)) == len(saved(name)["groups"]) == 1
    assert_right(program, name)


@pytest.mark.parametrize("name", RESPELLED)
def test_a_plan_follows_nodes_that_became_other_ops_or_bodies(replay, name):
    sample = RESPELLED[name]
    with pytest.warns(UserWarning, match="from another release"):
        program = replay(sample, saved(name))
    assert_as_onnxruntime(program, sample)


def test_a_plan_follows_ops_that_now_stay_in_f32(replay):
    sample = NARROWED["hard-swish"]
    with pytest.warns(UserWarning, match="from another release"):
        program = replay(sample, saved("hard-swish"))
    assert len(groups_of(program)) == 1
    assert_as_onnxruntime(program, sample, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:.*from another release")
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_keeps_its_plan(name):
    sample, plan = DECODERS[name], RELEASE / "decoders" / f"{name}.json"
    program = sample.compile(plan=plan)
    updates = 2 if name == "projected" else 0  # no product takes one as its epilogue
    assert len(groups_of(program)) == len(json.loads(plan.read_text())["groups"]) + updates
    assert_as_onnxruntime(program, sample)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["shared-buffer", "layer"])
def test_a_decoder_keeps_its_winners(name):
    install_database(folder := RELEASE / "decoders")
    kernels = (program := DECODERS[name].compile()).report()["kernels"].values()
    winners = list(map(perf_config.parse, json.loads((folder / "tuned.json").read_text())[name]))
    for facts in (x for x in kernels if x["kind"] != "elementwise"):
        assert facts["config_origin"] == "measured"
        assert perf_config.parse(facts["perf_config"]) in winners
    assert_as_onnxruntime(program, DECODERS[name])


def test_an_edit_follows_its_ops_into_a_branch(replay):
    plan, together = saved("branch"), ["then_body1/matmul.0", "then_body1/exp.0"]
    with pytest.warns(UserWarning, match="from another release"):
        assert together in groups_of(replay(RESPELLED["branch"], plan))
        edited = replay(RESPELLED["branch"], plan | {"forbid": [["matmul.0", "exp.0"]]})
    assert [together[0]] in groups_of(edited)


@pytest.mark.filterwarnings("error")
def test_a_plan_of_an_unchanged_graph_needs_no_warning(replay):
    program = replay(REWRITTEN["shared-weight"], saved("shared-weight"))
    assert groups_of(program) == [["matmul.0", "max.0"], ["matmul.1", "tanh.0"]]
    assert len(groups_of(replay(REWRITTEN["folded-norm"], saved("folded-norm")))) == 1


def test_a_moved_line_follows_its_op_to_another_id(aligned):
    [lines] = saved("batch-norm")["groups"]
    moved = [line for line in lines if line.startswith(("mul.1", "sub.0"))]
    groups = [lines[:5], moved, [line for line in lines[5:] if line not in moved]]
    program, warning = aligned("batch-norm", groups=groups, forbid=[["cast.1", "conv.0"]])
    assert groups_of(program)[1:] == [["mul.0", "sub.0"], ["conv.0", "max.0"]]
    assert "gone: cast.1, cast.2, expand_shape.0, mul.0." in warning
    assert "gone with them: [cast.1, conv.0]" in warning
    assert_right(program, "batch-norm")


def test_a_pair_reaches_through_a_new_op(aligned):
    [lines] = saved("scatter")["groups"]
    groups, pair = [lines[:4], lines[4:]], ["slice.0", "less.0"]
    program, warning = aligned("scatter", groups=groups)
    assert "join their neighbours: in_range.0, in_range.1." in warning
    assert {"in_range.0", "in_range.1"} < set(groups_of(program)[1])
    assert len(groups_of(aligned("scatter", groups=groups, force=[pair])[0])) == 1
    program, _ = aligned("scatter", forbid=[pair])
    first, second = groups_of(program)
    assert "slice.0" in first and "less.0" in second
    assert_right(program, "scatter")


def test_a_pair_can_name_a_reshape_that_has_no_line(aligned):
    [lines] = saved("scatter")["groups"]
    kept = [line for line in lines if "tensor." not in line]
    cut = next(n for n, line in enumerate(kept) if line.startswith("equal.0"))
    groups = [kept[:cut], kept[cut:]]
    program, _ = aligned("scatter", groups=groups, force=[["expand_shape.0", "equal.0"]])
    assert len(groups_of(program)) == 1


def test_a_deleted_line_still_gives_a_kernel_and_a_short_one_is_found(aligned):
    [lines] = saved("scatter")["groups"]
    kept = [line for line in lines if not line.startswith(("neg.0", "less.1"))]
    program, warning = aligned("scatter", groups=[[*kept, "less.1"]])
    assert [len(group) for group in groups_of(program)] == [1, 26]
    assert "kernels of their own: neg.0." in warning


@pytest.mark.parametrize(
    ("name", "sample", "message"),
    [
        ("batch-norm", altered("batch-norm", "6, 6]", "7, 7]"), "is 1x16x6x6xf16, not 1x16x7x7"),
        ("batch-norm", altered("batch-norm", "Relu", "Tanh"), "lacks 1 of its 3 nodes"),
        ("finite-fill", replace(REWRITTEN["finite-fill"], options={"dtype": "f16"}), "xf16"),
        ("finite-fill", REWRITTEN["scatter"], "lacks 3 of its 3 nodes"),
    ],
)
def test_another_model_is_refused(replay, name, sample, message):
    with pytest.raises(rocfuse.Error, match=f"for another graph.*{message}"):
        replay(sample, saved(name))


def test_what_cannot_be_followed_is_refused(replay):
    sample, plan = REWRITTEN["batch-norm"], saved("batch-norm")
    [lines] = plan["groups"]
    with pytest.raises(rocfuse.Error, match=r"cycle.*this release's"):
        replay(sample, plan | {"groups": [lines[:2] + lines[3:], lines[2:3]]})
    with pytest.raises(rocfuse.Error, match=r"does not say enough of mul\.0"):
        replay(sample, plan | {"groups": [[x[:6] if "hip.mul" in x else x for x in lines]]})
    with pytest.raises(rocfuse.Error, match="knows nothing of 8 of 9 ops"):
        replay(sample, plan | {"groups": [lines[:1]]})


def test_the_fingerprint_of_the_source_vouches_for_a_model(replay, tmp_path):
    """As if a later release had rewritten most of the nodes away."""
    sample = REWRITTEN["shared-weight"]
    plan_format.write(tmp_path / "today.json", read_report(sample.compile().report()).graph)
    plan = json.loads((tmp_path / "today.json").read_text())
    plan["groups"][0] += [f"neg.{n} hip.neg 48x64xf16 Neg:{n}" for n in range(9)]
    plan |= {"fingerprint": "0", "compiler": "0"}
    with pytest.warns(UserWarning, match="gone: neg.0"):
        assert len(groups_of(replay(sample, plan))) == 2
    with pytest.raises(rocfuse.Error, match="for another graph"):
        replay(altered("shared-weight", "[48,", "[40,"), plan)


def test_a_line_with_symbols_and_spaces_is_read(tmp_path):
    line = "topk.0   hip.topk  (2 * (n + 1))x4xf32, (n)x4xi64   my node (1)"
    (path := tmp_path / "plan.json").write_text(json.dumps(saved("scatter") | {"groups": [[line]]}))
    [[entry]] = plan_format.read(path).groups
    parts = "hip.topk", "(2 * (n + 1))x4xf32, (n)x4xi64", "my node (1)"
    assert entry.description == plan_format.Description(*parts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["folded-norm", "finite-fill"])
def test_a_winner_stays_with_its_anchor(name):
    def kernel(program):
        [facts] = program.report()["kernels"].values()
        return facts

    assert kernel(REWRITTEN[name].compile())["config_origin"] == "default"
    install_database()  # which the cached Program must give way to
    facts = kernel(program := REWRITTEN[name].compile())
    assert facts["config_origin"] == "measured"
    assert [perf_config.parse(facts["perf_config"])] == list(map(perf_config.parse, TUNED[name]))
    with Database() as database:
        assert facts["tuned_as"] in database.kernels().keys() - {facts["tuning_key"]}
    assert_right(program, name)


def test_tune_tries_an_inherited_winner_again(tmp_path, monkeypatch):
    monkeypatch.setattr("rocfuse.tuning.candidates.SPACES", {"quick": 1})
    install_database()
    rocfuse.tune(REWRITTEN["folded-norm"].compile(), prepare=tmp_path / "bundle")
    _, built = Bundle(tmp_path / "bundle").read(0)
    assert perf_config.parse(TUNED["folded-norm"][0]) in [
        perf_config.parse(x.config) for x in built
    ]


def test_a_kernel_prefers_its_own_entry_and_takes_none_from_another_anchor():
    install_database()
    kernels = REWRITTEN["shared-weight"].compile().report()["kernels"].values()
    assert [(x["config_origin"], "tuned_as" in x) for x in kernels] == [("measured", False)] * 2
    shifted = altered("folded-norm", "[1, 1, 1, 1]", "[2, 2, 0, 0]").compile()
    fast = REWRITTEN["folded-norm"].compile(numerics="fast")
    for program in (shifted, fast):
        assert {x["config_origin"] for x in program.report()["kernels"].values()} == {"default"}
