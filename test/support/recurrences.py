"""Seeded ONNX models of one LSTM, GRU or RNN, and what a Program says of its path."""

import numpy as np
from support.onnx_models import model_of, node

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(
    cell="LSTM",
    steps=5,
    batch=1,
    hidden=72,
    size=12,
    direction="forward",
    states=False,
    lengths=None,
    peepholes=False,
    dtype=np.float32,
    after=(),
    outputs=None,
    **attributes,
):
    """The model and its inputs. The op's results are `y`, `h` and `c`, which `after` may use."""
    random, directions = np.random.default_rng(0), 1 + (direction == "bidirectional")
    rows, finals = GATES[cell] * hidden, "hc" if cell == "LSTM" else "h"

    def normal(*shape, scale=1.0):
        return (random.standard_normal(shape) * scale).astype(dtype)

    inputs = {"x": normal(steps, batch, size)}
    weights = {
        "w": normal(directions, rows, size, scale=size**-0.5),
        "r": normal(directions, rows, hidden, scale=hidden**-0.5),
        "b": normal(directions, 2 * rows, scale=0.3),
    }
    if lengths is not None:
        inputs["lengths"] = np.array(lengths, np.int32)
    if states:
        inputs |= {f"{name}0": normal(directions, batch, hidden) for name in finals}
    if peepholes:
        weights["p"] = normal(directions, 3 * hidden)
    names = ["x", "w", "r", "b", "lengths", "h0", *(["c0", "p"] if cell == "LSTM" else [])]
    given = " ".join(name if name in inputs | weights else "_" for name in names)
    results = " ".join(["y", *finals])
    op = node(cell, given, results, hidden_size=hidden, direction=direction, **attributes)
    return model_of([op, *after], inputs, outputs or results, weights), inputs


def launches_by_kind(program):
    report = program.report()
    return [report["kernels"][launch["kernel"]]["kind"] for launch in report["launches"]]


def path_of(program):
    """`fused` or `per-step`, once the launches have been seen to bear that out."""
    [recurrence] = program.report()["recurrences"]
    launches = [x for x in program.report()["launches"] if x["kernel"] == recurrence["kernel"]]
    is_fused = recurrence["path"] == "fused"
    assert (len(launches) == 1) == is_fused == ("recurrence" in launches_by_kind(program))
    return recurrence["path"]
