"""What `torch.compile` promises, with the kernels on the simulator."""

import copy
import gc
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import Decoder, Residual, assert_same, simulated  # noqa: E402
from support.torch_reference import Evaluated  # noqa: E402

import rocfuse  # noqa: E402
from rocfuse.pytorch import executors, pieces  # noqa: E402
from rocfuse.pytorch.options import Options  # noqa: E402

nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def no_kernels(monkeypatch):
    """For tests of what surrounds a piece."""
    monkeypatch.setattr(pieces, "program_of", Evaluated)


@pytest.fixture
def runs(monkeypatch):
    """The tensors of each run of a piece."""
    seen, run = [], executors.Simulated.run

    def noting(self, tensors, *others):
        seen.append(tensors)
        run(self, tensors, *others)

    monkeypatch.setattr(executors.Simulated, "run", noting)
    return seen


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_a_resnet_is_one_piece(freeze, log):
    layout = torch.contiguous_format if freeze else torch.channels_last
    model, x = Residual().eval(), torch.randn(2, 3, 12, 12)
    model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    assert_same(simulated(model, freeze=freeze)(x), model(x))
    assert (log.pieces, log.warnings) == (1, "")


@pytest.mark.slow
@torch.no_grad()
def test_weights_that_may_change_are_turned_channels_last_in_each_run(monkeypatch):
    programs, program_of = [], pieces.program_of
    monkeypatch.setattr(
        pieces, "program_of", lambda *x: programs.append(program_of(*x)) or programs[-1]
    )
    model, x = (
        nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 2, groups=8)),
        torch.randn(2, 4, 7, 7),
    )
    compiled = simulated(model)
    for _ in range(2):
        assert_same(compiled(x), model(x))
        model[0].weight.data.mul_(2)
    between = {type.shape for type in programs[0].manifest.types("workspace").values()}
    assert between == {(8, 3, 3, 4), (2, 5, 5, 8), (1, 2, 2, 8)}
    assert torch.equal(compiled(x), simulated(model, fusion="none")(x))


@pytest.mark.slow
@torch.inference_mode()
def test_a_decoder_is_one_piece(log):
    model, ids = Decoder(32, 2), torch.randint(0, 50, (2, 8))
    assert_same(simulated(model)(ids), model(ids))
    assert (log.pieces, log.warnings) == (1, "")


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_pytorchs_own_layers(norm_first, no_kernels, log):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[4], [2]])

    def function(x):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding)

    # Some versions of Dynamo trace attention's slow path, whose result has other strides.
    torch.testing.assert_close(simulated(function)(x), function(x))
    assert log.warnings == ""


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fast_path_adds_a_float_mask(dtype, no_kernels, log, monkeypatch):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, dtype=dtype).eval()
    x, bias, key_bias = torch.randn(2, 5, 16, dtype=dtype), torch.randn(5, 5), torch.randn(2, 5)

    def function(x):
        return layer(x, bias), layer(x, src_key_padding_mask=key_bias)

    got = simulated(function)(x)
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    torch.testing.assert_close(got, function(x), rtol=0, atol=8 * torch.finfo(dtype).eps)
    assert log.warnings == ""


@torch.no_grad()
def test_the_fast_path_keeps_each_layer_s_own_gelu(no_kernels, log):
    compiled, x = simulated(lambda layer, x: layer(x)), torch.randn(2, 5, 16)
    for activation in ("gelu", nn.GELU("tanh"), nn.GELU()):
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0, activation, batch_first=True)
        layer.linear1.weight *= 4
        slow = layer(x)
        torch.testing.assert_close(compiled(layer.eval(), x), slow)
    assert log.warnings == ""


@pytest.mark.slow
def test_a_factor_that_keeps_the_size_copies(no_kernels, log):
    def scaled(x, *modes):
        return [nn.functional.interpolate(x, scale_factor=1.03, mode=mode) for mode in modes]

    def function(x, wide):
        copies = scaled(x, "nearest", "nearest-exact", "bilinear", "bicubic")
        return [*copies, *scaled(x[0], "linear"), *scaled(x[None], "trilinear")], scaled(
            wide, "nearest"
        )

    x, wide = torch.randn(1, 2, 20, 6), torch.randn(1, 2, 6, 40)
    copies, stretched = simulated(function)(x, wide)
    for y in copies:
        torch.testing.assert_close(y.view(x.shape), x)
    assert_same(stretched, scaled(wide, "nearest"))
    assert log.warnings == ""


def test_cpu_tensors_stay_in_pytorch_unless_the_simulator_is_asked_for(log, runs):
    x = torch.randn(4)
    assert_same(torch.compile(lambda x: x.sin() + 1, backend="rocfuse")(x), x.sin() + 1)
    assert "none of its tensors is on a GPU" in log.warnings
    assert not runs


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"frozen": True}, "unknown option 'frozen'; the options are 'device'"),
        ({"device": "gpu"}, "option 'device' is 'gpu', not one of None, 'sim'"),
        ({"arch": "gfx803"}, "option 'arch' is 'gfx803'"),
        ({"arch": "gfx942:xnack"}, "option 'arch' is 'gfx942:xnack': feature 'xnack'"),
        ({"compile_only": True}, "needs 'arch'"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(Exception, match=complaint) as caught:
        torch.compile(lambda x: x + 1, backend="rocfuse", options=options)(torch.ones(2))
    assert isinstance(getattr(caught.value, "inner_exception", caught.value), rocfuse.Error)


def test_the_architecture_may_be_a_target_id():
    assert Options.of({"arch": "gfx90a:sramecc+:xnack-"}) == Options.of({"arch": "gfx90a"})


def test_what_stays_in_pytorch_is_logged_with_its_reason(no_kernels, log, runs):
    def function(x):
        moved = x.as_strided([2], [3], 1) + x.exp()[..., :2].as_strided([2], [2])
        moved += x[:, :1].as_strided([2], [16])
        wide = F.scaled_dot_product_attention(*[x.double()] * 3)
        return (x + 1).cummax(-1).values * 2, moved, torch.fft.fft(x).real * 2, wide

    x = torch.randn(1, 2, 4, 4)
    assert_same(simulated(function)(x), function(x))
    for line in (
        "1 x aten.cummax is not supported",
        "aten.as_strided has an offset into an input's storage",
        "2 x aten.as_strided may read memory that is not part of its input",
        "aten._fft_r2c works on torch.complex64",
        "rocfuse.attention does not take f64",
    ):
        assert line in log.warnings
    assert len(runs) == 2


def test_as_strided_counts_from_the_start_of_the_storage(no_kernels):
    def function(x):
        inner = torch.slice_scatter((x * 2)[4:], x[:3], 0, 0, 3)
        outer = torch.slice_scatter(x, x[:3] * 9, 0, 0, 3)
        strided = torch.as_strided_scatter(x, x[:3] * 9, [3], [2], 4)
        return x.as_strided([12], [1], 0) + 1, [
            y.as_strided([3], [1], 6) + 1 for y in (inner, outer, strided)
        ]

    compiled, memory = simulated(function), torch.arange(16.0)
    for x in memory[:12], memory[4:]:
        assert_same(compiled(x), function(x))


def test_a_piece_that_the_compiler_refuses_runs_in_pytorch(log, monkeypatch):
    def refuse(*_, **__):
        raise rocfuse.Error("no room")

    monkeypatch.setattr(pieces, "compile_keyed", refuse)
    x = torch.randn(3, 4)

    def function(x):
        return (x.T * 2).cummax(-1).values + 1

    assert_same(simulated(function)(x), function(x))
    assert "ops to PyTorch: no room" in log.warnings


def test_random_numbers_are_drawn_in_order(no_kernels):
    def function(x):
        late = torch.bernoulli(x.sigmoid())
        return late * 2, torch.rand(4) + x

    x, results = torch.randn(4), []
    for way in (simulated(function), function):
        torch.manual_seed(1)
        results.append(way(x))
    assert_same(*results)


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, :3, 4:7],
    "stepped": lambda x: x[::3, 1::2, ::3],
    "column": lambda x: x[:, :, 0].T,
    "expanded": lambda x: x[:, :1, :5].expand(2, 4, 3, 5),
    "misaligned": lambda x: x[:, :1, 1:].expand(4, 2, 7),
    "windows": lambda x: x.unfold(2, 3, 1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_strided_inputs_are_read_where_they_lie(name, runs):
    x = LAYOUTS[name](torch.randn(4, 6, 8))
    assert_same(simulated(lambda x: x * 2)(x), x * 2)
    [[read, _]] = runs
    assert (read.data_ptr() == x.data_ptr()) == (name not in ("misaligned", "windows"))


def test_results_alias_as_they_do_in_pytorch():
    def function(x):
        y = x + 1
        return y, y[1:].T, x[0], x.clone(), x.clone(), y.as_strided([2], [4], 1) * 2

    x = torch.randn(3, 4)
    results = simulated(function)(x)
    assert_same(results, function(x))
    memory = [result.untyped_storage().data_ptr() for result in (*results, x)]
    assert [memory.index(address) for address in memory] == [0, 0, 2, 3, 4, 5, 2]


def test_inputs_are_updated_in_place(no_kernels):
    def function(cache, step, new):
        cache[:, 1:].mul_(2)
        cache.index_copy_(0, step, new)
        return cache.sum(0), step.add_(1)

    ours = torch.randn(4, 3), torch.tensor([1]), torch.randn(1, 3)
    theirs, compiled = copy.deepcopy(ours), simulated(function)
    for _ in range(2):
        assert_same((compiled(*ours), ours), (function(*theirs), theirs))


WRITES = {
    "index_copy_": lambda cache, at, rows: cache.index_copy_(2, at, rows),
    "indices": lambda cache, at, rows: cache.__setitem__((slice(None), slice(None), at), rows),
    "slice": lambda cache, at, rows: cache[:, :, 3:6].copy_(rows),
    "one row": lambda cache, at, rows: cache[:, :, 5].copy_(rows[:, :, 0]),
}


@torch.no_grad()
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_static_cache_gets_only_its_new_rows(write, runs, monkeypatch):
    def function(cache, at, rows):
        write(cache, at, rows * 2)
        return cache.sum(2)

    programs, program_of = [], pieces.program_of
    monkeypatch.setattr(
        pieces, "program_of", lambda *x: programs.append(program_of(*x)) or programs[-1]
    )
    ours = torch.randn(1, 2, 64, 4), torch.tensor([7, 63, 7]), torch.randn(1, 2, 3, 4)
    theirs, compiled = copy.deepcopy(ours), simulated(function)
    assert_same((compiled(*ours), ours), (function(*theirs), theirs))
    [program], [tensors] = programs, runs
    assert sum(x.shape == ours[0].shape for x in tensors) == 1, "it has no second cache"
    assert max(x.bytes_written for x in program.manifest.launches) < ours[0].nbytes / 2


@torch.no_grad()
def test_a_full_static_cache_loses_nothing_and_a_reader_gets_the_old_one():
    def function(cache, other, at, rows):
        before = other.flip(0)
        cache.index_copy_(0, at, rows)
        other.index_copy_(0, at, rows)
        return before

    ours = torch.randn(5, 4), torch.randn(5, 4), torch.tensor([4]), torch.randn(1, 4)
    theirs, compiled = copy.deepcopy(ours), simulated(function, dynamic=True)
    assert_same((compiled(*ours), ours), (function(*theirs), theirs))
    with pytest.raises(rocfuse.Error, match="index 5 is outside"):
        compiled(*ours[:2], torch.tensor([5]), ours[3] + 1)
    assert_same(ours, theirs)


UPDATES = {
    "in place": lambda model: model.weight.mul_(2),
    "state dict": lambda model: model.load_state_dict(nn.Linear(4, 3).state_dict()),
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(3, 4))),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(3, 4)),
    "through data": lambda model: model.weight.data.add_(1),
}


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_new_weights_are_seen(freeze, log):
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4)
    compiled = simulated(model, freeze=freeze)
    compiled(x)
    for name, update in UPDATES.items():
        if not freeze or name != "through data":
            update(model[0])
            assert_same(compiled(x), model(x), msg=name)
    assert log.pieces == 1


@pytest.mark.slow
@torch.no_grad()
def test_each_set_of_frozen_weights_is_packed_once_and_goes_with_its_module(monkeypatch):
    packed, bind = [], rocfuse.Program.bind
    models, x = [nn.Linear(4, 3) for _ in range(2)], torch.randn(2, 4)
    compiled = simulated(lambda model, x: model(x), freeze=True)
    compiled(models[0], x)
    monkeypatch.setattr(rocfuse.Program, "bind", lambda *given: packed.append(1) or bind(*given))
    for number in (1, 0, 1, 0):
        assert_same(compiled(models[number], x), models[number](x))
    assert len(packed) == 1

    def copies():
        gc.collect()
        return sum(type(x) is executors.Simulated for x in gc.get_objects())

    before = copies()
    del models[1]
    assert copies() == before - 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["resnet", "decoder"])
def test_gradients_and_running_statistics(family, no_kernels, log):
    model = Residual() if family == "resnet" else Decoder(16, 2)
    x = torch.randn(2, 3, 8, 8) if family == "resnet" else torch.randint(0, 50, (2, 4))
    eager = copy.deepcopy(model.to(memory_format=torch.channels_last))
    for way in (simulated(model, freeze=True), eager):
        way(x).square().mean().backward()
    states = ([[p.grad for p in m.parameters()], list(m.buffers())] for m in (model, eager))
    assert_same(*states, rtol=1e-4, atol=1e-5)
    assert "_backward is not supported" in log.warnings if family == "decoder" else not log.warnings


@pytest.mark.slow
def test_a_training_step_of_a_resnet_leaves_nothing_to_pytorch(log):
    model, x, labels = Residual(), torch.randn(2, 3, 12, 12), torch.tensor([4, 1])
    models = model, copy.deepcopy(model)

    def loss(model, x):
        return F.cross_entropy(model(x), labels)

    states = []
    for way, model in zip((simulated(loss), loss), models):
        value = way(model, x.requires_grad_())
        states.append([value, torch.autograd.grad(value, [x, *model.parameters()])])
        states[-1] += model.buffers()
    assert_same(*states, rtol=1e-4, atol=1e-5)
    assert (log.pieces, log.warnings) == (2, "")


@torch.no_grad()
def test_autocast(log):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), torch.randn(1, 2, 4, 16)

    def function(x):
        return F.scaled_dot_product_attention(model(x), x, x)

    with torch.autocast("cpu", torch.bfloat16):
        assert_same(simulated(function)(x), function(x), rtol=0.03, atol=0.03)
    assert (log.pieces, log.warnings) == (1, "")


def test_sizes_and_float_arguments_may_change(log):
    def function(x, y, factor):
        return (x.view(x.shape[0], 2, -1).mean(-1) * factor + y[:, :2]) / x.shape[0], x.shape[1] * 2

    compiled = simulated(function, dynamic=True)
    for rows, factor in ((3, 0.5), (5, 0.5), (3, 0.25), (5, 3.0)):
        x = torch.randn(rows, 4)
        assert_same(compiled(x, x + 1, factor), function(x, x + 1, factor))
    assert log.pieces == 1


@pytest.mark.slow
def test_gradients_and_attention_with_symbolic_sizes(no_kernels, runs):
    def function(x, w):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True) * (x @ w).tanh()

    compiled, data = simulated(function, dynamic=True), torch.randn(3, 2, 6, 4)
    for x in (data[1:, :, :3], data[:, :, 1:]):
        weights = [torch.eye(4).requires_grad_() for _ in range(2)]
        for way, w in zip((compiled, function), weights):
            way(x, w).sum().backward()
        assert_same(*(w.grad for w in weights))
    assert len(runs) == 4


def test_a_saved_activation_is_no_view_whatever_it_is_called(no_kernels):
    def function(x, w):
        return (x.transpose(0, 1) @ w).sum()  # saves an `_unsafe_view` of a copy of x

    x, w = torch.randn(3, 2, 4), torch.randn(4, 5, requires_grad=True)
    assert_same(*(torch.autograd.grad(way(x, w), w) for way in (simulated(function), function)))


def test_only_tensors_on_the_device_reach_a_piece(monkeypatch, log):
    def function(x, y):
        noise = (torch.rand(3) * 2).to(x.device)
        return x * noise * torch.tensor([1.0, 2, 3]).to(x.device) * y.sum()

    graphs = []
    monkeypatch.setattr(pieces, "program_of", lambda graph, *_: graphs.append(graph))
    options = {"arch": "gfx942", "compile_only": True}
    torch.compile(function, backend="rocfuse", options=options)(
        torch.ones(3).to("meta"), torch.ones(3)
    )
    [graph] = graphs
    assert [node.operator for node in graph.nodes].count("mul.Tensor") == 3
    for name in ("mul.Tensor", "_to_copy", "sum"):
        assert f"1 x aten.{name} works on cpu, not meta" in log.warnings


def test_control_flow_and_negated_views(no_kernels, log):
    def function(x, y):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + y

    compiled, y = simulated(function), torch.randn(3, dtype=torch.cfloat).conj().imag
    for x in (torch.ones(3), -torch.ones(3)):
        assert_same(compiled(x, y), function(x, y))
    assert "cond" not in log.warnings and "lazily negated view" in log.warnings


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_branch_that_is_taken_runs(dynamic, no_kernels, log, runs):
    def function(x, at):
        def nested(x):
            return torch.cond(at.sum() > 0, lambda x: (x + 1, x * 2), lambda x: (-x, x / 2), [x])

        a, b = torch.cond(at.max() < len(x), lambda x: (x * x[at], x.exp()), nested, [x.sin()])
        return a - b

    compiled = simulated(function, dynamic=dynamic)
    for x, at, pieces_run in (torch.randn(3), [2, 0, 1], 3), (torch.randn(3), [7, 0, 1], 4):
        runs.clear()
        assert_same(compiled(x, torch.tensor(at)), function(x, torch.tensor(at)))
        assert len(runs) == pieces_run
    assert log.warnings == ""


def test_a_cache_is_filled_with_both_branches(monkeypatch):
    graphs = []
    monkeypatch.setattr(pieces, "program_of", lambda graph, *_: graphs.append(graph))
    options = {"arch": "gfx942", "compile_only": True}
    choose = torch.compile(
        lambda flag, x: torch.cond(flag, torch.sin, torch.cos, [x]),
        backend="rocfuse",
        options=options,
    )
    choose(torch.tensor(True).to("meta"), torch.ones(3).to("meta"))
    assert [node.operator for graph in graphs for node in graph.nodes] == ["sin", "cos"]


@pytest.mark.large
def test_the_example(capfd):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torch_compile.py"))
    assert "agree" in capfd.readouterr().out


def test_sizes_that_depend_on_the_data(no_kernels, log):
    def function(x):
        return (x * 2)[x > 0].exp().sum() + x

    x = torch.randn(6)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(simulated(function)(x), function(x))
    assert "has sizes that depend on the data" in log.warnings
