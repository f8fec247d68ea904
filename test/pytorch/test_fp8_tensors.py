"""PyTorch's 8-bit floats, with the kernels on the simulator."""

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import assert_same, simulated  # noqa: E402

TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


@pytest.mark.slow
def test_casts_give_what_pytorch_does(log):
    def casts(x, *codes):
        return [*(x.to(dtype) for dtype in TYPES), *(y.t().contiguous().half() for y in codes)]

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    codes = [torch.arange(256, dtype=torch.uint8).view(dtype).view(16, 16) for dtype in TYPES]
    for actual, expected in zip(simulated(casts)(x, *codes), casts(x, *codes), strict=True):
        assert actual.dtype == expected.dtype
        assert_same(actual.float(), expected.float(), rtol=0, atol=0)
    assert (log.pieces, log.warnings) == (1, "")


@pytest.mark.parametrize(
    ("left", "by_rows", "result"),
    [(TYPES[0], False, torch.bfloat16), (TYPES[2], True, torch.float32), (TYPES[0], False, None)],
)
def test_a_scaled_product(left, by_rows, result, log):
    def product(x, w, of_rows, of_columns, bias):
        a = (x / of_rows).to(left)
        return torch._scaled_mm(a, w.t(), of_rows, of_columns, bias, out_dtype=result)

    # Small integers and powers of two make every sum exact, whatever its order.
    torch.manual_seed(0)
    x, w, bias = (torch.randint(-9, 10, shape).float() for shape in ((24, 64), (32, 64), (32,)))
    shapes = ((24, 1), (1, 32)) if by_rows else ((), ())
    scales = [2.0 ** torch.randint(-3, 0, shape) for shape in shapes]
    inputs = x, w.to(TYPES[0]), *scales, bias.bfloat16()
    actual, expected = simulated(product)(*inputs), product(*inputs)
    assert actual.dtype == expected.dtype
    assert_same(actual.float(), expected.float(), rtol=0, atol=0)
    assert (log.pieces, log.warnings) == (1, "")
