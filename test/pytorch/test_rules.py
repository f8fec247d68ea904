"""Every rule against PyTorch. A family is one graph, which keeps the cost of tracing down."""

import math

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import assert_same, simulated  # noqa: E402
from support.torch_reference import Evaluated  # noqa: E402

pytestmark = pytest.mark.sweep

F = torch.nn.functional
FAMILIES = {}


def family(*makers):
    """Each maker is a shape to fill at random, or a function that gives a tensor."""

    def register(function):
        FAMILIES[function.__name__] = function, makers
        return function

    return register


def given(values, dtype=None):
    return lambda: torch.tensor(values, dtype=dtype)


EDGES = given([-math.inf, -3.5, -2.0, -0.5, -0.0, 0.0, 0.3, 1.0, 2.5, 40.0, math.inf, math.nan])
INTEGERS = given([-7, -3, -1, 0, 2, 7])


@family(EDGES, INTEGERS)
def functions(x, n):
    names = """abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin
        acos atan sinh cosh tanh asinh acosh atanh erf sigmoid relu sign floor ceil round trunc
        isnan isinf logical_not nan_to_num""".split()  # noqa: SIM905
    return [getattr(torch, name)(x) for name in names], n.sqrt(), n.floor(), n.isnan(), n.sign()


@family((3, 8))
def activations(x):
    plain = F.silu, F.gelu, F.elu, F.hardswish, F.hardsigmoid, F.softplus, F.mish, F.relu6, F.glu
    return [f(x * 4) for f in plain], F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2)


@family(EDGES, INTEGERS)
def division(x, n):
    y, m = x[:, None], n[:, None] * 2 + 1
    return (
        [a.div(b, rounding_mode=mode) for a, b in ((x, y), (n, m)) for mode in ("floor", "trunc")],
        [n / m, n % m, n.fmod(m), n // -2, x[1:-2] % -0.75, x.fmod(2), 5 % m, 1 / x],
        [x**2, x**3, x**-1, x**0, x.abs() ** 0.5, x**y, 2**x, n**2, n**1.0, x * 1.0 // 0.125],
    )


@family(
    given([1.5, -2048, 6e4, 1e-3], torch.float16),
    given([1, 2, 200, 255], torch.uint8),
    given([-1, 2, -100, 127], torch.int8),
    given([True, False, True, False]),
    given(0.5, torch.float64),
    given([1, 2, 3, 2**24 + 1], torch.int32),
)
def promotion(half, byte, small, flag, scalar, wide):
    return (
        [
            half * 1e5 * 1e-7,
            half / 1e5,
            half * scalar,
            half + half.bfloat16(),
            half.sub(2, alpha=3),
        ],
        [byte + small, byte * 2, byte + 0.5, byte * scalar, 3 - byte, small + flag, wide / 2],
        [flag + flag, flag * flag, flag + 1, flag.sum(), byte.sum(), small.cumsum(0)],
        [byte > small, half == 1e-3, wide > 2.5, wide == 2**24, flag != small, half <= scalar],
        [flag & (byte > 1), flag ^ True, ~flag, ~small, byte | 8, wide << 2, small >> 1],
        [torch.where(flag, half, 2), torch.where(flag, 1, 2.5), half.masked_fill(flag, -math.inf)],
        [half.clamp(max=3), wide.clamp(1.5, 2.5), torch.maximum(byte, small), small.bool()],
        [torch.logical_xor(half, flag), (half * -2)[:1].to(torch.uint8), torch.cat([byte, half])],
    )


@family((4, 6, 5))
def layout(x):
    parts = [*x.split(4, 1), *x.split([1, 0, 3]), *x.unbind(-1)[1:3], *x.chunk(2, 2)]
    views = [x.permute(2, 0, 1), x[0].t(), x[-1, 1:-1:2], x[:, -100:100, None], x[1, 2, 3]]
    return (
        [part + 1 for part in (*parts, *views, x[:, :1].expand(2, 4, 3, 5), x.mT.reshape(20, 6))],
        [x.flip(0, -1), x.repeat(2, 1, 2, 1), x.roll(2, 1), torch.stack([x, -x], -1)],
        [x.tril(-1), x.triu(2), torch.cat([x.new_empty(0), x, x[:, :2]], 1)],
        [F.pad(x, (1, 2, -1, 0), value=3), F.pad(x, (2, 1), "reflect"), F.pixel_shuffle(x, 2)],
        [F.pad(x, (1, 1, 0, 2), "replicate"), F.pad(x, (1, 2), "circular")],
        [F.pad(x, (3, -2, -4, 5), "reflect"), F.pad(x, (-6, 3, 2, -1), "replicate")],
    )


@family((4, 6))
def writes(x):
    y, z = x.clone(), x * 2
    y[1:3] = x[0]
    y[:, 1::2] += 1
    y[-1, 0] = 7
    z[z > 1] = 0
    z.T[2].fill_(3)
    return y, z


@family((4, 5, 3), given([[3, -1], [0, 1]]), given([2, 0]))
def indexing(x, i, j):
    table, y = x[:, :, 0], x.clone()
    y[j, :, j] = x[0, :, 0]
    return (
        [x[i], x[:, i], x[i, j], x[:, i, j], x[i, :, j], x.index_select(-1, j)],
        [F.embedding(i.abs(), table), table.gather(1, i.abs())],
        [y, x.index_copy(1, j, -x[:, :2]), x.index_fill(0, j, 5)],
    )


@family((3,))
def values(x):
    made = [torch.arange(3), torch.arange(0.5, 2, 0.5), torch.full([3], 2.5), torch.eye(3)]
    made += [torch.tensor([1, -2, 3]), torch.tensor(0.25), torch.linspace(0, 1, 3)]
    return [x * y for y in made], torch.zeros_like(x), x.new_ones(2, 2), torch.full_like(x, 4)


@family((3, 4, 5), given([[1.0, math.nan, 3], [2, 2, -1], [-math.inf] * 3]))
def reductions(x, odd):
    return (
        [x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.prod(-1), x.amax((0, 1)), x.min()],
        [x.sum(1, dtype=torch.float64), x[0, 0, 0].sum(0), x[0, 0, 0].softmax(-1)],
        [odd.max(1), odd.min(1, keepdim=True), odd.argmax(), x.argmin(1), (x > 1).max(2)],
        [(x > 0).any(1), (x > -2).all(), x.any(dim=()), x.var(1), x.std(), x.var(0, correction=0)],
        [torch.var_mean(x, -1, keepdim=True), x.logsumexp(1), F.normalize(x, dim=1)],
        [torch.linalg.vector_norm(x, order, 2) for order in (0, 1, 2, 3, -math.inf)],
        [x.cumsum(1), x.cumprod(0), x.softmax(1), odd.softmax(1), x.log_softmax(-1)],
        [F.cross_entropy(x[0], x[1].argmax(1)), F.mse_loss(x, x * x)],
    )


@family((2, 4, 3, 5), (4,), (5,))
def norms(x, channel, row):
    return (
        [F.layer_norm(x, [5], row, -row), F.layer_norm(x, [3, 5]), F.rms_norm(x, [5], row)],
        [F.group_norm(x, 2), F.group_norm(x, 2, channel, -channel), F.instance_norm(x)],
        [F.batch_norm(x, channel, channel.abs() + 1), F.batch_norm(x, None, None, training=True)],
    )


@family((2, 3, 4), (4, 5), (5,))
def products(a, b, c):
    return (
        [a @ b, a @ a.mT, b @ c, c @ c, F.linear(a, b.T, c), torch.einsum("bij,jk->bki", a, b)],
        [torch.addmm(c, a[0], b, beta=0.5, alpha=2), torch.addmm(c * math.nan, a[0], b, beta=0)],
        [torch.baddbmm(c[:3], a, a.mT, beta=-1, alpha=0.5), (a * 9).int() @ (b * 9).int()],
    )


@family((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (2, 1, 5, 7))
def attention(q, k, v, bias):
    attend = F.scaled_dot_product_attention
    seen = torch.cat([bias[:, :, :4] > 0, bias[:, :, 4:] > 99], 2)  # the last row sees nothing
    return (
        [attend(q, k, v), attend(q, k, v, is_causal=True, scale=0.5), attend(q, k, v[..., :3])],
        [attend(q, k, v, seen), attend(q, k, v, bias), attend(q, k, v, bias[0, 0])],
        [attend(q, k[:, :2], v[:, :2], enable_gqa=True), attend(q, k[:1], v[:1])],
        [attend(q[0], k[0], v[0]), attend(q[0, 0], k[0, 0], v[0, 0])],
        attend(*(x.view(2, 2, 2, -1, 8) for x in (q, k, v)), bias[:, None]),
    )


@family((2, 4, 7, 6), (4, 2, 3, 3), (4,))
def windows(x, w, b):
    return (
        [F.conv2d(x, w, b, (2, 1), 1, groups=2), F.conv2d(x[0, :2], w, padding="same", dilation=2)],
        [F.conv1d(x[:, :2, 0], w[:, :, 0]), F.conv_transpose2d(x, w, b[:2], 2, 1, 1)],
        [F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2), F.max_pool3d(x, 2)],
        [F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x[0], 2, 1, 1, count_include_pad=False)],
        [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (3, 4), (9, 1))],
        [F.interpolate(x, (9, 4), mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
    )


def convolution_gradients(x, w, stride, pad, dilation, groups, extra=None, wanted=(True,) * 3):
    window = stride, pad, dilation, extra is not None, extra or [0] * len(pad), groups
    y = torch.convolution(x, w, None, *window)
    results = torch.ops.aten.convolution_backward(y.sin(), x, w, y.shape[1:2], *window, wanted)
    return [result for result, is_wanted in zip(results, wanted) if is_wanted]


@family((2, 4, 7, 6), (4, 2, 3, 3))
def gradients_of_convolutions(x, w):
    x, w, each = x / 2, w / 2, convolution_gradients
    return (
        each(x, w, [2, 3], [1, 0], [1, 1], 2),
        each(x, w[:, :1], [2, 1], [3, 2], [2, 3], 4, wanted=(False, True, False)),
        each(x[:, :2, 0], w[..., :1, 0], [4], [2], [1], 1, wanted=(True, False, True)),
        each(x[:, None], w[:, None], [1, 2, 2], [0, 1, 1], [2, 1, 1], 1),
        each(x, w, [2, 3], [1, 0], [1, 2], 2, extra=[1, 2]),
        each(x[:, :, 0], w[:, :, 0], [1], [1], [3], 1, extra=[2]),
        each(x[:0], w, [1, 1], [0, 0], [1, 1], 2),
    )


@family((2, 3, 7, 6))
def gradients_of_pools(x):
    ties = torch.where(x > 1.2, math.nan, torch.where(x < 0, -math.inf, (x * 2).round()))
    aten, results = torch.ops.aten, []
    for image, window in (
        (ties, ([3, 3], [2, 2], [1, 1], [1, 1], True)),
        (x[0], ([2, 2], [], [0, 1], [2, 1], False)),
        (ties, ([2, 3, 2], [1, 1, 3], [1, 0, 0], [1, 1, 1], False)),
    ):
        name = f"max_pool{len(window[0])}d_with_indices"
        y, at = getattr(aten, name)(image, *window)
        results += y, at, getattr(aten, f"{name}_backward")(at.sin(), image, *window, at)
    for window in (
        ([3, 3], [2, 2], [1, 1], True, True, None),
        ([3, 2], [1, 3], [1, 1], False, False, None),
        ([2, 2], [2, 2], [0, 0], False, True, None),
        ([2, 3, 3], [2, 2, 2], [0, 1, 1], True, False, 5),
    ):
        name = f"avg_pool{len(window[0])}d"
        y = getattr(aten, name)(x, *window)
        results += y, getattr(aten, f"{name}_backward")(y, x, *window)
    for size in [7, 3], [3, 4], [9, 1], [2, 3, 4]:
        name = f"adaptive_max_pool{len(size)}d"
        y, at = getattr(aten, name)(ties, size)
        results += y, at, getattr(aten, f"{name}_backward")(at.cos(), ties, at)
        results.append(getattr(aten, f"_adaptive_avg_pool{len(size)}d_backward")(at.cos(), x))
    return results


@family((4, 6, 5), given([1.25, -2.675, 1234.5, 0.004]))
def views_of_memory(x, odd):
    y, z = x * 2, x.clone()
    z.diagonal(-1, 2, 1).mul_(3)
    z[0].zero_()
    diagonals = x.diagonal(), x.diagonal(2, -1, 0), x.diagonal(-3, 1, 2), x.diagonal(9)
    return (
        [view + 1 for view in diagonals],
        [z, x[0].trace(), odd.diag_embed(1), torch.diagonal_scatter(x[0], odd[:3], 2)],
        [x.view(dtype) ^ 1 for dtype in (torch.int32, torch.int16, torch.uint8)],
        [x.bfloat16().view(torch.int16) + 0, x.view(-1, 6).view(torch.int64) >> 3],
        [(x.view(torch.int32) & ~255).view(torch.float32) * 2],
        [x.half().view(-1, 4).view(torch.uint8).flip(0).view(torch.float16) * 2],
        [odd.round(decimals=n) for n in (2, 0, -1)],
        [x.clone().addcmul_(x, y, value=odd[0]), x.clone().add_(y, alpha=odd[1])],
    )


@family((4, 6, 5))
def any_strides(x):
    return (
        x.as_strided([3, 4], [1, 7]) + 1,
        x[1:].as_strided([5, 3, 2], [2, 1, 0]) + 1,
        x.permute(2, 0, 1).exp().as_strided([2, 9], [40, 3], 4) + 1,
        torch.as_strided_scatter(x.mT * 2, x[0, :3, :2].reshape(2, 3), [2, 3], [1, 2], 9),
        torch.as_strided_scatter(x * 2, x[0, 0, :4], [4], [7], 2),
    )


@family((6, 3), given([[2, 0], [2, 5]]), (2, 2, 3))
def training(w, at, dy):
    some, others = [w, dy], [w.exp(), dy.exp()]
    return (
        [torch.ops.aten.embedding_dense_backward(dy, at, 6, n, n > 0) for n in (-1, 5)],
        [torch._foreach_add(some, others, alpha=2), torch._foreach_mul(some, [2, 3])],
        [torch._foreach_addcdiv(some, some, others, 0.5), torch._foreach_lerp(some, others, 0.1)],
        [torch._foreach_maximum(some, 0.1), torch._foreach_pow(0.9, some)],
        [torch._foreach_sqrt(others), torch._foreach_div(some, w[0, 0])],
    )


@family((5, 12), (12, 12), given([4, 0, 4, 1, 1, 4, 3, 0, 4, 4, 1, 3]), EDGES)
def sorts_and_scatters(x, new, at, edges):
    some = at.expand(3, 12).T
    return (
        [*x.sort(), *x.topk(3, 0), *x.topk(4, largest=False), *x[0, 0].sort()],
        [*edges.repeat(2).sort(stable=True, descending=True), at.argsort(stable=True)],
        [x.index_add(0, at, new, alpha=2), x.index_put((at,), new, accumulate=True)],
        [x.scatter_add(0, some, new), x.scatter(0, some, 7), x.scatter(1, some[:2, :1], new)],
        [x.index_add(-1, at[:3].int(), new[:5, :3]), *x.topk(0), *edges.topk(5), *x.topk(12)],
        [x.scatter_reduce(0, some, new, kind) for kind in ("prod", "amin", "mean")],
    )


@family((0, 3), (3, 2), ())
def empty_and_scalar(nothing, y, s):
    return nothing + 1, nothing.sum(0) + s, nothing @ y, y[:, :0] @ nothing + s, s * s, s[None] * y


@pytest.mark.parametrize("on", ["reference", pytest.param("simulator", marks=pytest.mark.large)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_pytorch(name, on, log, monkeypatch):
    if on == "reference":
        monkeypatch.setattr("rocfuse.pytorch.pieces.program_of", Evaluated)
    function, makers = FAMILIES[name]
    inputs = [maker() if callable(maker) else torch.randn(maker) for maker in makers]
    assert_same(simulated(function)(*inputs), function(*inputs))
    assert log.warnings == ""


@pytest.mark.large
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_symbolic_sizes(name, log, monkeypatch):
    """Some cannot take symbols and are specialised, but no op may be left to PyTorch."""
    monkeypatch.setattr("rocfuse.pytorch.pieces.program_of", Evaluated)
    function, makers = FAMILIES[name]
    inputs = [maker() if callable(maker) else torch.randn(maker) for maker in makers]
    assert_same(simulated(function, dynamic=True)(*inputs), function(*inputs))
    assert "to PyTorch" not in log.warnings


def test_results_that_pytorch_has_exactly(monkeypatch):
    monkeypatch.setattr("rocfuse.pytorch.pieces.program_of", Evaluated)

    def function(twos, tens, x, half):
        y = x[:, None]
        whole = twos.log2().long(), tens.log10().long(), half.div(3, rounding_mode="trunc")
        return *whole, (x // y).double(), (x % y).double()

    tens = torch.tensor([1e-30, 0.1, 1e3, 1e15, 1e30], dtype=torch.float64)
    x, half = torch.tensor([-27, -3, -1, -0.0, 0.0, 0.1, 3]), torch.arange(6000, 6200).half()
    inputs = 2.0 ** torch.arange(-126, 128), tens, x, half
    for got, wanted in zip(simulated(function)(*inputs), function(*inputs), strict=True):
        assert repr(got.tolist()) == repr(wanted.tolist())  # which tells the two zeros apart


def test_a_batched_product_is_scaled_before_it_is_rounded(monkeypatch):
    monkeypatch.setattr("rocfuse.pytorch.pieces.program_of", Evaluated)
    scores = simulated(lambda a: torch.baddbmm(a[..., :1], a, a.mT, alpha=0.125))
    assert scores(torch.full((1, 1, 4), 256, dtype=torch.float16)).item() == 2**15 + 256


def test_a_norm_in_f64_has_its_epsilon_in_f64(monkeypatch):
    monkeypatch.setattr("rocfuse.pytorch.pieces.program_of", Evaluated)

    def function(x, a, b):
        return (
            F.layer_norm(x, [4], a, b, eps=0.1),
            F.group_norm(x, 2, a, b, eps=0.1),
            F.batch_norm(x, a, b.abs(), b, a, eps=0.1),
        )

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 4, 4), (4,), (4,))]
    assert_same(simulated(function)(*inputs), function(*inputs), rtol=0, atol=1e-13)
