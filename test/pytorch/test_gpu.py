"""The backend on a real GPU. docs/internals/testing.md says how to run this."""

import copy
import os

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import Decoder, Residual, assert_same  # noqa: E402

from rocfuse.pytorch.backend import compile_graph  # noqa: E402

CACHE, FILL = os.environ.get("ROCFUSE_TEST_CACHE"), os.environ.get("ROCFUSE_TEST_FILL")

pytestmark = pytest.mark.skipif(
    not (FILL or torch.cuda.is_available()), reason="PyTorch finds no GPU"
)

GPU = "cpu" if FILL else "cuda"
CLOSE = {"rtol": 2e-3, "atol": 2e-3}  # PyTorch's convolutions use tf32
EACH_WAY = pytest.mark.parametrize("dynamic", [False, True])


@pytest.fixture(autouse=True)
def _kept_cache(cache_folder, monkeypatch):
    assert CACHE or not FILL, "ROCFUSE_TEST_FILL needs ROCFUSE_TEST_CACHE, the folder to fill"
    monkeypatch.setenv("ROCFUSE_CACHE_DIR", CACHE or str(cache_folder))


def on_gpu(function, dynamic=None, **options):
    options |= {"arch": FILL, "compile_only": True} if FILL else {}
    return torch.compile(function, backend=compile_graph, dynamic=dynamic, options=options)


def all_is_compiled():
    """Filling the cache ends here, before a test first needs `torch.cuda`."""
    if FILL:
        pytest.skip("its Programs are in the cache")


def decoder():
    return Decoder().to(GPU).requires_grad_(False), torch.randint(0, 50, (2, 24), device=GPU)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_resnet(layout, mode, log):
    model = Residual().eval().to(GPU, memory_format=layout)
    x = torch.randn(2, 3, 32, 32, device=GPU).contiguous(memory_format=layout)
    with mode():
        assert_same(on_gpu(model)(x), model(x), **CLOSE)
    assert (log.pieces, log.warnings) == (1, "")


@EACH_WAY
def test_pytorch_only_allocates(dynamic):
    def function(x, y):
        return (x * y).softmax(-1) @ y.T

    x, y = torch.randn(64, 48, device=GPU).T, torch.randn(48, 100, device=GPU)[:, 16:80]
    y, compiled = y.contiguous() if dynamic else y, on_gpu(function, dynamic)
    assert_same(compiled(x, y), function(x, y), **CLOSE)
    all_is_compiled()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x, y)
    used = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert "aten::empty_strided" in used
    assert used <= {"aten::empty", "aten::empty_strided"}


@EACH_WAY
def test_a_misaligned_input_and_a_scalar_on_the_cpu(dynamic):
    def function(x, scale):
        return (x * scale).tanh()

    x, compiled = torch.randn(1001, device=GPU), on_gpu(function, dynamic)
    for part, scale in ((x[:-1], torch.tensor(2.0)), (x[1:], torch.tensor(-0.5))):
        assert_same(compiled(part, scale), function(part, scale))


@EACH_WAY
def test_runs_follow_the_current_stream(dynamic):
    model, ids = decoder()
    compiled, expected = on_gpu(model, dynamic), model(ids)
    compiled(ids)
    all_is_compiled()
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            late = torch.zeros_like(ids)
            torch.cuda._sleep(10**7)
            results.append(compiled(late.copy_(ids)))
    torch.cuda.synchronize()
    assert_same(results, [expected] * 6, **CLOSE)


@EACH_WAY
def test_a_captured_graph_sees_new_inputs_and_weights(dynamic):
    model, ids = decoder()
    compiled = on_gpu(model, dynamic)
    compiled(ids)
    all_is_compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(ids)
    for _ in range(2):
        ids.random_(0, 50)
        model.up.weight.data.mul_(1.5)
        graph.replay()
        assert_same(result, model(ids), **CLOSE)


@EACH_WAY
def test_a_split_sum_in_a_captured_graph_and_out_of_it(dynamic):
    a, b = torch.randn(64, 16384, device=GPU) / 128, torch.randn(16384, 64, device=GPU)
    a, b, compiled = a.half(), b.half(), on_gpu(lambda a, b: (a @ b).relu(), dynamic)
    results = [compiled(a, b) for _ in range(4)]
    all_is_compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results.append(compiled(a, b))
    graph.replay()
    graph.replay()
    assert_same(results, [(a.float() @ b.float()).relu().half()] * 5, **CLOSE)


@EACH_WAY
def test_frozen_weights_follow_an_update(dynamic):
    model, ids = decoder()
    compiled = on_gpu(model, dynamic, freeze=True)
    for _ in range(2):
        assert_same(compiled(ids), model(ids), **CLOSE)
        model.k.weight.mul_(2)


@EACH_WAY
def test_gradients(dynamic):
    layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)
    model, x = torch.nn.Sequential(*layers).to(GPU), torch.randn(16, 32, device=GPU)
    eager = copy.deepcopy(model)
    on_gpu(model, dynamic)(x).square().sum().backward()
    eager(x).square().sum().backward()
    assert_same(*([p.grad for p in m.parameters()] for m in (model, eager)), **CLOSE)


def test_one_program_serves_a_transformer_block_at_every_size(log):
    model, _ = decoder()
    compiled = on_gpu(model, dynamic=True)
    for shape in [(3, 24), (2, 2), (5, 129), (2, 700)] * 3:  # later rounds replay graphs
        ids = torch.randint(0, 50, shape, device=GPU)
        assert_same(compiled(ids), model(ids), **CLOSE)
    assert (log.pieces, log.warnings) == (1, "")


@torch.no_grad()
def test_one_program_serves_a_resnet_at_every_batch_size(log):
    model = Residual().eval().to(GPU)
    compiled = on_gpu(model)
    for batch in (4, 2, 13):
        x = torch.randn(batch, 3, 32, 32, device=GPU)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=15)  # or each device finds a range of its own
        assert_same(compiled(x), model(x), **CLOSE)
    assert (log.pieces, log.warnings) == (1, "")


def test_a_cache_that_is_updated_in_place(log):
    def step(cache, q, at):
        cache[:, :, at : at + 1] = q
        seen = cache[:, :, : at + 1]
        return torch.nn.functional.scaled_dot_product_attention(q, seen, seen)

    ours = torch.randn(2, 3, 300, 32, device=GPU)
    theirs, compiled = ours.clone(), on_gpu(step, dynamic=True)
    for at in (40, 41, 7, 250):
        q = torch.randn(2, 3, 1, 32, device=GPU)
        assert_same((compiled(ours, q, at), ours), (step(theirs, q, at), theirs), **CLOSE)
    assert log.pieces == 1 and "attention needs a head size" in log.warnings


def test_numbers_strides_and_empty_results_that_vary(log):
    def function(x, n):
        return x[n:].exp(), x * (1 / x.shape[1]) + n, x.numel() + n

    compiled = on_gpu(function, dynamic=True)
    for rows, columns, n in (9, 20, 3), (70, 33, 5), (6, 8, 6):
        x = torch.randn(rows, columns + 3, device=GPU)[:, 1:-1].detach()
        assert_same(compiled(x, n), function(x, n))
    assert log.warnings == ""


def test_a_size_that_is_first_met_in_a_capture():
    model, ids = decoder()
    compiled, longer = on_gpu(model, dynamic=True), torch.randint(0, 50, (3, 90), device=GPU)
    compiled(ids)
    all_is_compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(longer)
    graph.replay()
    assert_same(result, model(longer), **CLOSE)
