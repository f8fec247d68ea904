"""Small models for `fusion="persistent"`, and a fake GPU that follows their tables."""

import ctypes

import numpy as np
from onnx import TensorProto, helper
from support.stateful import KernelGpu, model, normal, op

from rocfuse.runtime.format.tasks import Argument, Field, Moment, task_words
from rocfuse.runtime.gpu.tables import LoadedTable
from rocfuse.runtime.persistent.stretches import stretches_of

F16, WIDTH = TensorProto.FLOAT16, 64
DECODER_SYMBOLS = {"past": (0, 16, 40), "new": (1, 1, 1), "batch": (1, 1, 1)}


def halves(seed, *shape):
    return (normal(seed, *shape) / shape[0] ** 0.5).astype(np.float16)


def encoder(layers, rows, attends=True):
    """Each layer has weights of its own. `rows` may name a symbol."""
    nodes, weights = [], {}
    for n in range(layers):
        shapes = {"g": [WIDTH], "w": [WIDTH, WIDTH], "u": [WIDTH, WIDTH]}
        weights |= {
            f"{x}{n}": halves(len(weights) + m, *s) for m, (x, s) in enumerate(shapes.items())
        }
        heads = {"q_num_heads": 2, "kv_num_heads": 2}
        nodes += [
            op("LayerNormalization", f"x{n} g{n}", f"n{n}"),
            op("MatMul", f"n{n} w{n}", f"q{n}"),
            op("Attention", f"q{n} q{n} q{n}", f"a{n}", **heads)
            if attends
            else op("Relu", f"q{n}", f"a{n}"),
            op("MatMul", f"a{n} u{n}", f"o{n}"),
            op("Add", f"o{n} x{n}", f"x{n + 1}"),
        ]
    return model(nodes, {"x0": (F16, [1, rows, WIDTH])}, f"x{layers}", weights)


def tokens(rows):
    return {"x0": normal(9, 1, rows, WIDTH).astype(np.float16)}


def packed():
    """Two products of one row with 4-bit weights, each after a norm."""
    nodes, weights, sizes = [], {}, {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32}
    for n in range(2):
        codes = np.random.default_rng(n).integers(0, 256, (WIDTH, 2, 16), np.uint8)
        weights |= {f"c{n}": codes, f"s{n}": halves(n, 2 * WIDTH), f"g{n}": halves(n, WIDTH)}
        inputs = [f"n{n}", f"c{n}", f"s{n}"]
        nodes += [
            op("RMSNormalization", f"x{n} g{n}", f"n{n}"),
            helper.make_node("MatMulNBits", inputs, [f"x{n + 1}"], domain="com.microsoft", **sizes),
        ]
    return model(nodes, {"x0": (F16, [1, 1, WIDTH])}, "x2", weights)


def is_one_launch(manifest):
    return (
        len([*stretches_of(manifest.launches, manifest.persistent)]) == 1 < len(manifest.launches)
    )


def phases_in(table, arguments):
    """Each phase's launch and its values, from the memory that the kernel's `arguments` lead to."""
    words = len(table.fields) * task_words(table.arguments)
    tasks = np.array((ctypes.c_int32 * words).from_address(arguments[Argument.TASKS]))
    rows = tasks.reshape(len(table.fields), -1)[:, len(Field) :].copy().view(np.int64)
    passed = arguments[len(Argument) :]
    for number, launch in enumerate(table.launches):
        own = zip(launch.args, rows[table.phases.searchsorted(number)].tolist())
        yield launch, [passed[x] if isinstance(a, str) and x < len(passed) else x for a, x in own]


class TableGpu(KernelGpu):
    """It runs a persistent launch's phases one by one. Its clock ticks once for each reading."""

    def __init__(self, monkeypatch, program):
        super().__init__(monkeypatch, program)
        self._binaries = {name: x.binary for name, x in program.manifest.kernels.items()}
        self.cut_short = None
        """An Error for the next persistent launch to raise, when it has claimed some tasks."""

    def _decode(self, call):
        kernel, launch, values = super()._decode(call)
        return (call.owner.table if isinstance(call.owner, LoadedTable) else kernel), launch, values

    def execute(self, kernels, stream):
        for kernel, launch, arguments in kernels:
            if launch.kernel != "persistent":
                super().execute([(kernel, launch, arguments)], stream)
                continue
            counters = self._rest(arguments[Argument.COUNTERS], stream, True)
            assert not counters.any(), "the counters are not zero"
            if error := self.cut_short:
                counters[0], self.cut_short = 5, None
                raise error
            for phase, own in phases_in(kernel, arguments):
                super().execute([(self._code[self._binaries[phase.kernel]], phase, own)], stream)
            if arguments[Argument.IS_TIMED]:
                log = self._rest(arguments[Argument.LOG], stream, True).view(np.int64)
                readings = launch.grid[0] * len(Moment)
                log[:readings] = round(self._seconds * 1e6) + np.arange(readings)
