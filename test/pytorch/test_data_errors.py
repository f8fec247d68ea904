"""Where PyTorch on the CPU raises an error for an index or a divisor, so does the backend."""

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import assert_same, simulated  # noqa: E402
from torch.nn import functional  # noqa: E402

from rocfuse import Error  # noqa: E402


def everything(x, select, gather, rows, columns, put, copy, labels, classes, divisors):
    return (
        x.index_select(0, select),
        x.gather(1, gather[:, None]),
        x[rows, columns],
        x.index_put((put,), x[0]),
        x.index_copy(1, copy, x[:, :2]),
        functional.cross_entropy(x, labels),
        functional.one_hot(classes, 3),
        labels // divisors,
        labels % divisors,
    )


GOOD = {
    "select": [1, 0],
    "gather": [2, 0],
    "rows": [-2, 1],
    "columns": [-3, 2],
    "put": [-2, 1],
    "copy": [2, 0],
    "labels": [2, -100],
    "classes": [0, 2],
    "divisors": [-1, 7],
}
BAD = {
    "select": -1,
    "gather": -1,
    "rows": 2,
    "columns": 3,
    "put": -3,
    "copy": -1,
    "labels": -1,
    "classes": 3,
    "divisors": 0,
}


@pytest.mark.slow
def test_each_op_raises_where_pytorch_does(log):
    compiled, x = simulated(everything), torch.randn(2, 3)
    good = {name: torch.tensor(values) for name, values in GOOD.items()}
    for name, value in BAD.items():
        given = good | {name: torch.tensor([value, GOOD[name][1]])}
        with pytest.raises((IndexError, RuntimeError)):
            everything(x, **given)
        with pytest.raises(Error, match=f"index {value} " if value else "divided by zero"):
            compiled(x, **given)
    assert_same(compiled(x, **good), everything(x, **good))
    assert (log.pieces, log.warnings) == (1, "")


def test_a_division_that_a_select_guards_is_no_error():
    """PyTorch lets this pass on a GPU."""
    compiled = simulated(lambda a, b: torch.where(b != 0, a // b, -1))
    assert compiled(torch.tensor([7, 7]), torch.tensor([0, 2])).tolist() == [-1, 3]
