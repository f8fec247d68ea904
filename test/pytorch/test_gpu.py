"""The backend on a real GPU."""

import copy

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import Decoder, Residual, assert_same  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

GPU = "cuda"
CLOSE = {"rtol": 2e-3, "atol": 2e-3}  # PyTorch's convolutions use tf32


def on_gpu(function, **options):
    return torch.compile(function, backend="rocfuse", options=options)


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


def test_pytorch_only_allocates():
    def function(x, y):
        return (x * y).softmax(-1) @ y.T

    x, y = torch.randn(64, 48, device=GPU).T, torch.randn(48, 100, device=GPU)[:, 16:80]
    compiled = on_gpu(function)
    assert_same(compiled(x, y), function(x, y), **CLOSE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x, y)
    used = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert "aten::empty_strided" in used
    assert used <= {"aten::empty", "aten::empty_strided"}


def test_a_misaligned_input_and_a_scalar_on_the_cpu():
    def function(x, scale):
        return (x * scale).tanh()

    x, compiled = torch.randn(1001, device=GPU), on_gpu(function)
    for part, scale in ((x[:-1], torch.tensor(2.0)), (x[1:], torch.tensor(-0.5))):
        assert_same(compiled(part, scale), function(part, scale))


def test_runs_follow_the_current_stream():
    model, ids = decoder()
    compiled, expected = on_gpu(model), model(ids)
    compiled(ids)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            late = torch.zeros_like(ids)
            torch.cuda._sleep(10**7)
            results.append(compiled(late.copy_(ids)))
    torch.cuda.synchronize()
    assert_same(results, [expected] * 6, **CLOSE)


def test_a_captured_graph_sees_new_inputs_and_weights():
    model, ids = decoder()
    compiled = on_gpu(model)
    compiled(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(ids)
    for _ in range(2):
        ids.random_(0, 50)
        model.up.weight.data.mul_(1.5)
        graph.replay()
        assert_same(result, model(ids), **CLOSE)


def test_a_split_sum_in_a_captured_graph_and_out_of_it():
    a, b = torch.randn(64, 16384, device=GPU) / 128, torch.randn(16384, 64, device=GPU)
    a, b, compiled = a.half(), b.half(), on_gpu(lambda a, b: (a @ b).relu())
    results = [compiled(a, b) for _ in range(4)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results.append(compiled(a, b))
    graph.replay()
    graph.replay()
    assert_same(results, [(a.float() @ b.float()).relu().half()] * 5, **CLOSE)


def test_frozen_weights_follow_an_update():
    model, ids = decoder()
    compiled = on_gpu(model, freeze=True)
    for _ in range(2):
        assert_same(compiled(ids), model(ids), **CLOSE)
        model.k.weight.mul_(2)


def test_gradients():
    layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)
    model, x = torch.nn.Sequential(*layers).to(GPU), torch.randn(16, 32, device=GPU)
    eager = copy.deepcopy(model)
    on_gpu(model)(x).square().sum().backward()
    eager(x).square().sum().backward()
    assert_same(*([p.grad for p in m.parameters()] for m in (model, eager)), **CLOSE)
