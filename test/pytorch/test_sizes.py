"""PyTorch's symbolic sizes become symbols, so that one Program serves every shape."""

import math
import re

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import Decoder, Residual, assert_same, simulated  # noqa: E402
from support.torch_reference import Evaluated  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.fx.experimental.symbolic_shapes import ShapeEnv  # noqa: E402

from rocfuse.frontends.aten.graph import key, symbols_of  # noqa: E402
from rocfuse.pytorch import pieces  # noqa: E402
from rocfuse.pytorch.graphs import CompiledGraph  # noqa: E402
from rocfuse.pytorch.options import Options  # noqa: E402

F = torch.nn.functional
LARGE = pytest.mark.large


@pytest.fixture
def on():
    return "reference"


@pytest.fixture
def graphs(monkeypatch, on):
    """Those that have been compiled."""
    seen, program_of = [], Evaluated if on == "reference" else pieces.program_of

    def noting(graph, *others):
        program = program_of(graph, *others)
        seen.append(graph)
        return program

    monkeypatch.setattr(pieces, "program_of", noting)
    return seen


def assert_same_at(function, shapes, dynamic=True, **options):
    compiled = simulated(function, dynamic, **options)
    for shape in shapes:
        x = torch.randn(shape)
        assert_same(compiled(x), function(x))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("on", ["reference", pytest.param("simulator", marks=LARGE)])
def test_a_transformer_block_is_compiled_once(graphs, log):
    model = Decoder(32, 2)
    compiled = simulated(model, dynamic=True)
    for shape in (3, 7), (2, 2), (5, 16), (2, 67):
        ids = torch.randint(0, 50, shape)
        assert_same(compiled(ids), model(ids))
    assert (len(graphs), log.warnings) == (1, "")


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("on", "freeze"),
    [("reference", False), *(pytest.param("simulator", x, marks=LARGE) for x in (False, True))],
)
def test_a_conv_net_is_compiled_once(freeze, graphs, log):
    shapes = (2, 3, 12, 14), (5, 3, 9, 9), (3, 3, 21, 16)
    assert_same_at(Residual().eval(), shapes, freeze=freeze)
    assert (len(graphs), log.warnings) == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize("on", ["simulator"])
def test_integers_as_arguments_and_results(graphs, log):
    def function(x, n):
        places = torch.arange(n, n + x.shape[1])
        return x[:, 1:n] * n, (x + places) / x.shape[0], x.numel() // 3 + n, (x + 1).shape[1] % n

    compiled = simulated(function, dynamic=True)
    for rows, columns, n in (4, 12, 7), (3, 30, 25), (2, 6, 4):
        x = torch.randn(rows, columns)
        assert_same(compiled(x, n), function(x, n))
    assert (len(graphs), log.warnings) == (1, "")


def test_automatic_dynamic_shapes(graphs):
    assert_same_at(lambda x: x.softmax(0) + 1, [(n, 4) for n in (3, 5, 9, 2)], dynamic=None)
    assert [len(symbols_of(graph)) for graph in graphs] == [0, 1]


def test_a_marked_range_is_kept_and_the_first_size_is_not_in_the_key(graphs):
    for rows in (5, 33):
        torch.compiler.reset()
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 4), 0, min=3, max=64)
        assert_same(simulated(torch.sin)(x), x.sin())
    ranges = [(s.least, s.typical, s.most) for graph in graphs for s in symbols_of(graph)]
    assert ranges == [(3, 5, 64), (3, 33, 64)]
    assert key(graphs[0]) == key(graphs[1])


def test_the_order_of_the_arguments_is_not_in_the_key(graphs):
    def size_first(x, n):
        return (n + 0, x[:, 1:] * n)[1]

    for function in (size_first, lambda x, n: x[:, 1:] * n):
        assert_same(simulated(function, dynamic=True)(x := torch.randn(3, 4), 7), x[:, 1:] * 7)
    assert key(graphs[0]) == key(graphs[1])


@pytest.mark.slow
def test_layout_ops_and_pieces_around_an_op_that_stays(graphs, log):
    def function(x):
        y = x.T.clone()
        y[1:-1] = 2
        halves = F.pad(x, (1, x.shape[0]))[:, ::2].cummax(-1).values
        parts = x.T.reshape(-1), x[-1] + x[0], x.repeat(2, 1).tril(), x.var(1), x.flip(1).cumsum(0)
        return y, halves[1:, 1:].exp(), torch.cat([x, x[:, -2:]], 1), x > x.shape[0], parts

    assert_same_at(function, [(5, 12), (7, 9), (4, 20)])
    assert len(graphs) == 2
    assert "sizes" not in log.warnings and "anew" not in log.warnings


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 2:], lambda x: x[:, ::2], lambda x: x[:1].expand(9, -1)]
)
def test_strided_inputs(view, graphs):
    compiled = simulated(lambda x: x * 2, dynamic=True)
    for shape in (5, 12), (7, 22):
        x = view(torch.randn(shape))
        assert_same(compiled(x), x * 2)
    assert len(graphs) == 1


def test_gradients(graphs, log):
    def loss(x, w):
        return (x @ w).tanh().softmax(1).square().mean()

    compiled = simulated(loss, dynamic=True)
    for x in (torch.randn(2, 5, 4), torch.randn(3, 9, 4)):
        weights = [torch.eye(4).requires_grad_() for _ in range(2)]
        for way, w in zip((compiled, loss), weights):
            way(x, w).backward()
        assert_same(*(w.grad for w in weights))
    assert (len(graphs), log.warnings) == (2, "")


def test_division_by_a_float_that_is_traced(graphs, log):
    compiled, x = simulated(lambda x, scale: x / scale**0.5, dynamic=True), torch.randn(3, 4)
    assert_same(compiled(x, 3.0), x / 3.0**0.5)
    assert (len(graphs), log.warnings) == (1, "")


@pytest.mark.parametrize("on", ["reference", pytest.param("simulator", marks=LARGE)])
def test_only_the_head_size_of_a_growing_cache_is_fixed(graphs, log):
    def step(keys, q):
        keys = torch.cat([keys, q], 1)
        return F.scaled_dot_product_attention(q, keys, keys), keys

    compiled = simulated(step, dynamic=True)
    for past, width in (5, 8), (6, 8), (7, 4), (33, 8):
        keys, q = torch.randn(2, past, width), torch.randn(2, 1, width)
        assert_same(compiled(keys, q), step(keys, q))
    assert [len(symbols_of(graph)) for graph in graphs] == [2, 2]
    [warning] = log.warnings.splitlines()
    assert re.search(r"each value of L\['\w+'\].size\(\)\[2\]: attention needs a head", warning)


@pytest.mark.parametrize("on", ["reference", pytest.param("simulator", marks=LARGE)])
def test_a_cache_of_open_length_is_written_and_read_at_any_place(graphs, log):
    def step(cache, new, at):
        cache[at : at + new.shape[0]] = new
        cache.select(0, at - 2).add_(1)
        return cache[: at + 1].sum(0), cache[at] * 2

    compiled = simulated(step, dynamic=True)
    for length, count, at in (16, 3, 4), (16, 2, 13), (70, 9, 50), (8, 2, 5):
        cache, new = torch.randn(length, 7), torch.randn(count, 7)
        ours, theirs = cache.clone(), cache.clone()
        assert_same((compiled(ours, new, at), ours), (step(theirs, new, at), theirs))
    assert (len(graphs), log.warnings) == (1, "")


@pytest.mark.parametrize("on", ["reference", pytest.param("simulator", marks=LARGE)])
def test_floats_and_roundings_of_sizes(graphs, log):
    def function(x):
        rows, columns = x.shape
        return x * (1 / columns), rows / 2, x.new_ones(math.ceil(columns / 4) + 1) * 2, rows > 4

    assert_same_at(function, [(5, 12), (3, 9), (7, 30)])
    assert (len(graphs), log.warnings) == (1, "")


@LARGE
@pytest.mark.parametrize("on", ["simulator"])
def test_the_gradient_of_a_batch_norm_is_compiled_once(graphs, log):
    def loss(x):
        return F.batch_norm(x, None, None, training=True).sin().var(0).sum()

    compiled = simulated(loss, dynamic=True)
    for rows in (5, 9, 12):
        x = torch.randn(rows, 3, requires_grad=True)
        ours, theirs = (torch.autograd.grad(way(x), x) for way in (compiled, loss))
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
    assert (len(graphs), log.warnings) == (2, "")


def test_a_float_that_a_kernel_cannot_take_fixes_only_its_own_symbol(graphs, log):
    assert_same_at(lambda x: F.leaky_relu(x, 1 / x.shape[1]), [(3, 4), (5, 4), (5, 6)])
    assert [len(symbols_of(graph)) for graph in graphs] == [1, 1]
    assert log.warnings.endswith("each value of L['x'].size()[1]: leaky_relu needs a fixed float")


def test_integers_of_either_sign_and_beyond_a_symbol_s_range(graphs, log):
    compiled, x = simulated(lambda x, n: x + n, dynamic=True), torch.arange(4)
    for n in (-3, 5, 9, -8, 2**40):
        assert_same(compiled(x, n), x + n)
    assert len(graphs) == 3
    assert log.warnings.endswith(f"for L['n'] = {2**40}, which it took to be at most 2147483647")


def test_a_negative_index(graphs, log):
    compiled = simulated(lambda x, n: x[n] * 2, dynamic=True)
    for rows, n in (5, -2), (40, -33):
        assert_same(compiled(x := torch.randn(rows, 3), n), x[n] * 2)
    assert (len(graphs), log.warnings) == (1, "")


def test_a_size_that_breaks_an_assumption_is_fixed_by_itself(graphs, log):
    assert_same_at(lambda x: x.view(-1, 2).sum(1), [(4, 3), (6, 5), (3, 4), (3, 6)])
    assert [len(symbols_of(graph)) for graph in graphs] == [2, 1]
    [warning] = log.warnings.splitlines()
    assert "anew for L['x'].size()[0] = 3, which it took to be a multiple of 2" in warning


@pytest.mark.parametrize("on", ["simulator"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 2**24), (torch.int32, 2**31 - 1)])
def test_sizes_that_break_a_bound_together_are_fixed_together(dtype, most, graphs, log):
    def function(x, y):
        return torch.full((1,), len(x) * len(y)).to(dtype).long() + x[:1]

    compiled = simulated(function, dynamic=True)
    for sizes in ((3, 5), (2, 70_003), (70_001, 70_003)):
        x, y = (torch.zeros(n, dtype=torch.int64) for n in sizes)
        assert torch.equal(compiled(x, y), function(x, y))
    assert [len(symbols_of(graph)) for graph in graphs] == [2, 0]
    assert f"<= {most}" in log.warnings


def test_a_graph_whose_arguments_do_not_show_a_symbol_is_traced_for_each_size(graphs, log):
    """As a backward graph could be, if it were given only a tensor of twice the size."""
    real = torch.ones(10)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        doubled = mode.from_tensor(real, static_shapes=False).repeat(2)
        module = make_fx(lambda x: x.exp(), tracing_mode="symbolic")(doubled)
    compiled = CompiledGraph(module, Options(device="sim"), (), {})
    for size in (6, 8, 6):
        assert_same(compiled([x := torch.randn(size)]), x.exp())
    assert [symbols_of(graph) for graph in graphs] == [[], []]
    assert log.warnings.count("for each set of sizes: no argument gives the size") == 1


def test_assertions_about_sizes_are_not_reported_as_ops(graphs, log):
    compiled = simulated(torch.exp)
    for rows in (0, 1, 5):
        torch._dynamo.decorators.mark_unbacked(x := torch.randn(rows, 4), 0)
        assert_same(compiled(x), x.exp())
    assert (len(graphs), log.warnings) == (1, "")
