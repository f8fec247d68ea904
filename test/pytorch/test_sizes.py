"""PyTorch's symbolic sizes become symbols, so that one Program serves every shape."""

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import Decoder, Residual, assert_same, simulated  # noqa: E402
from support.torch_reference import Evaluated  # noqa: E402

from rocfuse.frontends.aten.graph import key, symbols_of  # noqa: E402
from rocfuse.pytorch import pieces  # noqa: E402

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


@torch.no_grad()
@pytest.mark.parametrize("on", ["reference", pytest.param("simulator", marks=LARGE)])
def test_a_transformer_block_is_compiled_once(graphs, log):
    model = Decoder(32, 2)
    compiled = simulated(model, dynamic=True)
    for shape in (3, 7), (2, 2), (5, 16), (2, 67):
        ids = torch.randint(0, 50, shape)
        assert_same(compiled(ids), model(ids))
    assert (len(graphs), log.warnings) == (1, "")


@torch.no_grad()
@pytest.mark.parametrize(
    ("on", "freeze"),
    [("reference", False), *(pytest.param("simulator", x, marks=LARGE) for x in (False, True))],
)
def test_a_conv_net_is_compiled_once(freeze, graphs, log):
    shapes = (2, 3, 12, 14), (5, 3, 9, 9), (3, 3, 21, 16)
    assert_same_at(Residual().eval(), shapes, freeze=freeze)
    assert (len(graphs), log.warnings) == (1, "")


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


def test_layout_ops_and_pieces_around_an_op_that_stays(graphs, log):
    def function(x):
        y = x.T.clone()
        y[1:-1] = 2
        halves = F.pad(x, (1, x.shape[0]))[:, ::2].sort().values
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


def test_a_graph_that_cannot_take_symbols_is_specialised(graphs, log):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    assert_same_at(attend, [(2, 3, 5, 8), (2, 3, 6, 4), (2, 3, 5, 8)])
    assert [symbols_of(graph) for graph in graphs] == [[], []]
    assert log.warnings.count("for each set of sizes: attention needs a head size") == 1


def test_an_integer_outside_its_range_is_specialised(graphs, log):
    compiled, x = simulated(lambda x, n: x + n, dynamic=True), torch.arange(4)
    for n in (5, -3, 9, 2**40):
        assert_same(compiled(x, n), x + n)
    assert len(graphs) == 3
    assert log.warnings.count("anew for") == 2 and "must be from 0 to" in log.warnings


def test_sizes_outside_a_narrowed_range_are_specialised(graphs, log):
    def function(x, n):
        return x[n] + 1

    compiled = simulated(function, dynamic=True)
    for rows, n in (10, 3), (12, 2), (50, 40), (3, 2):
        x = torch.randn(rows, 4)
        assert_same(compiled(x, n), function(x, n))
    assert symbols_of(graphs[0]) and not symbols_of(graphs[-1])
    assert "anew for" in log.warnings


def test_an_integer_that_is_known_to_be_negative(log):
    x = torch.randn(5, 3)
    assert_same(simulated(lambda x, n: x[n] * 2, dynamic=True)(x, -2), x[-2] * 2)
    assert "the integer -2 is outside 0 to 2147483647" in log.warnings
