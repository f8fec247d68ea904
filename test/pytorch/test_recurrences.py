"""`nn.LSTM`, `nn.GRU` and `nn.RNN` under `torch.compile`."""

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import assert_same, simulated  # noqa: E402
from support.torch_reference import Evaluated  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence  # noqa: E402

import rocfuse.pytorch  # noqa: E402
from rocfuse.pytorch import pieces, rnn_modules  # noqa: E402

pytestmark = pytest.mark.sweep

nn, aten = torch.nn, torch.ops.aten
BOTH = {"bidirectional": True}
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, **BOTH),
    "gru": lambda: nn.GRU(3, 4, **BOTH),
    "lstm without biases": lambda: nn.LSTM(3, 4, bias=False),
    "tanh": lambda: nn.RNN(3, 4, 2, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", **BOTH),
}


def wider(*values):
    return pytest.param(*values, marks=pytest.mark.large)


@pytest.fixture(autouse=True)
def _restored(monkeypatch):
    for kind in nn.LSTM, nn.GRU, nn.RNN:
        monkeypatch.setattr(kind, "forward", kind.forward)
    rnn_modules.install.cache_clear()
    rnn_modules._warn_once.cache_clear()
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """The graph of each piece. It is evaluated with no kernels."""
    seen = []
    monkeypatch.setattr(pieces, "program_of", lambda x, *_: seen.append(x) or Evaluated(x))
    return seen


def is_whole(graphs, count=1):
    return sum(node.operator == "recurrence" for x in graphs for node in x.nodes) == count


def states_for(layer, *batch):
    shape = layer.num_layers * (1 + layer.bidirectional), *batch, layer.hidden_size
    return (torch.randn(shape), torch.randn(shape)) if layer.mode == "LSTM" else torch.randn(shape)


@pytest.mark.parametrize(
    "name", ["lstm", "gru", "relu", wider("lstm without biases"), wider("tanh")]
)
def test_layers_are_one_op(name, graphs, log):
    rocfuse.pytorch.allow_rnns()
    layer, x = LAYERS[name](), torch.randn(5, 5, 3)

    def function(x, states, unbatched):
        return layer(x[:2]), layer(x, states), layer(x[0], unbatched)

    given = x, states_for(layer, 5), states_for(layer)
    assert_same(simulated(function)(*given), function(*given))
    assert is_whole(graphs, 3) and (len(graphs), log.warnings) == (1, "")


@pytest.mark.parametrize("name", ["lstm", "tanh", wider("gru")])
def test_dynamos_own_switch_is_enough_for_a_fixed_length(name, graphs, log):
    layer, x = LAYERS[name](), torch.randn(2, 3, 3)
    assert_same(simulated(layer)(x), layer(x))
    assert is_whole(graphs) and log.warnings == ""


def test_the_length_and_the_batch_stay_open(graphs, log):
    rocfuse.pytorch.allow_rnns()
    layer = LAYERS["gru"]()
    compiled = simulated(layer, dynamic=True)
    for x in torch.randn(6, 2, 3), torch.randn(9, 5, 3):
        assert_same(compiled(x), layer(x))
    assert is_whole(graphs) and log.warnings == ""


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("lstm", [2, 5, 1, 5]),
        ("gru", [4, 2, 1]),
        wider("relu", [1, 3]),
        ("lstm without biases", [3]),
    ],
)
def test_packed_sequences(name, lengths, graphs, log):
    rocfuse.pytorch.allow_rnns()
    layer, is_sorted = LAYERS[name](), lengths == sorted(lengths, reverse=True)

    def function(x, lengths, states):
        y, finals = layer(pack_padded_sequence(x, lengths, enforce_sorted=is_sorted), states)
        return pad_packed_sequence(y), finals

    states = None if is_sorted else states_for(layer, len(lengths))
    given = torch.randn(5, len(lengths), 3), torch.tensor(lengths), states
    assert_same(simulated(function)(*given), function(*given))
    assert is_whole(graphs) and log.warnings == ""


@pytest.mark.slow
def test_packed_sequences_of_any_lengths_are_one_launch(log, monkeypatch):
    programs, program_of = [], pieces.program_of
    monkeypatch.setattr(
        pieces, "program_of", lambda *x: programs.append(program_of(*x)) or programs[-1]
    )
    rocfuse.pytorch.allow_rnns()
    layer = nn.LSTM(7, 4, **BOTH)
    compiled = simulated(layer, dynamic=True)
    for lengths in [2, 5, 3], [6, 1]:
        x = pack_padded_sequence(torch.randn(6, len(lengths), 7), lengths, enforce_sorted=False)
        assert_same(compiled(x, None), layer(x))
    [program] = programs
    assert [x["path"] for x in program.report()["recurrences"]] == ["fused"]
    assert log.warnings == ""


@pytest.mark.parametrize(
    ("form", "name"),
    [("cudnn", "lstm"), ("miopen", "gru"), wider("cudnn", "relu"), wider("miopen", "tanh")],
)
def test_the_operators_of_cudnn_and_miopen(form, name, graphs, log):
    layer, x = LAYERS[name](), torch.randn(3, 3, 3)
    states, packed = states_for(layer, 3), pack_padded_sequence(x, [3, 1, 1])
    h, c = states if name == "lstm" else (states, None)
    mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode)
    weights, count, layers = list(layer.parameters()), 4 if layer.bias else 2, layer.num_layers

    def call(x, sizes):
        rest = layers, layer.batch_first, 0.0, False, layer.bidirectional, sizes, None
        if form == "cudnn":
            results = aten._cudnn_rnn(x, weights, count, None, h, c, mode, 4, 0, *rest)
        else:
            results = aten.miopen_rnn(x, weights, count, h, c, mode, 4, *rest)
        return results[0], results[1] if c is None else results[1:3]

    got = simulated(lambda x, data: (call(x, []), call(data, [3, 1, 1])))(x, packed.data)
    y, finals = layer(packed, states)
    torch.testing.assert_close(got, (layer(x, states), (y.data, finals)))
    assert is_whole(graphs, 2) and log.warnings == ""


@pytest.mark.parametrize("is_reversed", [True, wider(False)])
def test_the_operator_of_onednn(is_reversed, graphs, log):
    def function(x, h, c, *weights):
        flags = is_reversed, [], 2, 4, 1, True, False, False, False
        return aten.mkldnn_rnn_layer(x, *weights, h, c, *flags)[:3]

    given = torch.randn(5, 2, 3), *torch.randn(2, 1, 2, 4), *nn.LSTM(3, 4).parameters()
    assert_same(simulated(function)(*given), function(*given))
    assert is_whole(graphs) and log.warnings == ""


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_replaced", [True, False])
@pytest.mark.parametrize("why", ["needs gradients", "has dropout", wider("has projections")])
def test_what_cannot_be_fused_is_right_and_says_why(why, is_replaced, graphs, log):
    if is_replaced:
        rocfuse.pytorch.allow_rnns()
    options = {"has dropout": {"num_layers": 2, "dropout": 1}, "has projections": {"proj_size": 2}}
    layer, x, results = nn.LSTM(3, 4, **options.get(why, {})), torch.randn(2, 2, 3), []
    with torch.set_grad_enabled(why == "needs gradients"):
        for way in simulated(layer), layer:
            y, (h, c) = way(x)
            slopes = torch.autograd.grad(y.sum() + c.sum(), layer.weight_hh_l0) if y.grad_fn else ()
            results.append((y, h, c, slopes))
    assert_same(*results)
    assert why in log.warnings and is_whole(graphs, 0)


def test_bad_input_gets_pytorchs_own_error(graphs):
    rocfuse.pytorch.allow_rnns()
    compiled = simulated(nn.GRU(3, 4))
    with pytest.raises(RuntimeError, match="must be equal to input_size"):
        compiled(torch.randn(2, 2, 5))
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        compiled(torch.randn(2, 2, 3), torch.randn(1, 1, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_layers_can_still_be_scripted():
    rocfuse.pytorch.allow_rnns()
    model, x = nn.Sequential(LAYERS["lstm"]()), torch.randn(3, 2, 3)
    assert_same(torch.jit.script(model)(x), model(x))


@pytest.mark.large
def test_other_backends_get_pytorchs_own_operator():
    rocfuse.pytorch.allow_rnns()
    layer, x = LAYERS["lstm"](), torch.randn(3, 2, 3)
    for given in x, pack_padded_sequence(x, [1, 3], enforce_sorted=False):
        assert_same(torch.compile(layer, backend="aot_eager")(given), layer(given))
