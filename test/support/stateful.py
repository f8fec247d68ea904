"""Small models that have state, and a fake GPU that runs their kernels on the simulator."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from support.fake_driver import FakeDriver

from rocfuse.checking.simulator.kernel import SimulatedKernel

F32, I64 = TensorProto.FLOAT, TensorProto.INT64
CAPACITY, WORDS = 40, 11
CACHES = {"new_k": "k", "new_v": "v"}


def model(nodes, inputs, outputs, weights=None):
    """`inputs` has each one's type and shape."""
    declared = [helper.make_tensor_value_info(name, *x) for name, x in inputs.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs.split()))
    arrays = [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()]
    graph = helper.make_graph(nodes, "g", declared, results, arrays)
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def op(kind, inputs, outputs, **attributes):
    domain = "com.microsoft" if kind == "GroupQueryAttention" else ""
    return helper.make_node(kind, inputs.split(" "), outputs.split(), domain=domain, **attributes)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def decoder():
    """One layer as Optimum exports it, with a count of the words that is state of a fixed shape."""
    nodes = [op("Gather", "table ids", "x")]
    for name in "qkv":
        nodes += [
            op("MatMul", f"x w{name}", f"{name}1"),
            op("Reshape", f"{name}1 heads", f"{name}2"),
            op("Transpose", f"{name}2", f"{name}3", perm=[0, 2, 1, 3]),
        ]
    nodes += [
        op("Concat", "k k3", "new_k", axis=2),
        op("Concat", "v v3", "new_v", axis=-2),
        op("Unsqueeze", "mask axes", "mask4"),
        op("Cast", "mask4", "visible", to=TensorProto.BOOL),
        op("Shape", "q3", "front", end=3),
        op("Concat", "front one", "scores", axis=0),
        op("Expand", "visible scores", "wide"),
        op("Attention", "q3 new_k new_v wide", "y"),
        op("ReduceSum", "ids last", "sum"),
        op("Add", "total sum", "new_total"),
    ]
    weights = {f"w{name}": normal(n, 16, 16) / 4 for n, name in enumerate("qkv")}
    weights |= {"table": normal(3, WORDS, 16), "heads": [0, 0, 2, 8], "axes": [1, 2]}
    cache = F32, ["batch", 2, "past", 8]
    inputs = {"ids": (I64, ["batch", "new"]), "mask": (I64, ["batch", "all"]), "k": cache}
    inputs |= {"v": cache, "total": (I64, ["batch", 1])}
    return model(nodes, inputs, "y new_k new_v new_total", weights | {"one": [1], "last": [1]})


class KernelGpu(FakeDriver):
    """It knows no buffer's size, so a launch counts as using all that follows each address."""

    def __init__(self, monkeypatch, *programs):
        super().__init__(programs[0].manifest.arch, capacity=1 << 24)
        self._code = {
            x.binary: SimulatedKernel(x.target_ir)
            for program in programs
            for x in program.manifest.kernels.values()
        }
        monkeypatch.setattr("rocfuse.runtime.program.open_driver", lambda name, number: self)

    def function(self, module, name, dynamic_lds_bytes):
        return self._code[module]

    def peek(self, tensor):
        """Its contents, without a read that the next run would have to wait for."""
        data = self.allocations[tensor.address].data[: tensor.type.bytes]
        return data.view(tensor.type.dtype.numpy).reshape(tensor.type.shape).copy()

    def _decode(self, call):
        return call.function, call.launch, super()._decode(call)[1]

    def _rest(self, address, stream, is_written):
        if address in self.mapped or not any(
            start <= address < start + x.size for start, x in self.allocations.items()
        ):
            start = max(x for x in self.mapped if x <= address)
            return self.mapped[start][address - start :]
        start = max(x for x in self.allocations if x <= address)
        span = [(address, start + self.allocations[start].size - address)]
        return self.access(stream, **{"writes" if is_written else "reads": span})[0]

    def execute(self, kernels, stream):
        for kernel, launch, values in kernels:
            buffers = sum(isinstance(x, str) for x in launch.args)
            scratch = range(buffers - len(launch.scratch), buffers)
            outputs = range(scratch.start - len(launch.outputs), scratch.start)
            memory = [self._rest(values[n], stream, n >= outputs.start) for n in range(buffers)]
            memory = [
                x[: x.size - x.size % p.dtype.itemsize] for x, p in zip(memory, kernel.parameters)
            ]
            copies = [x.copy() for x in memory]
            before = [x.copy() for x in memory]
            kernel.launch(
                launch.grid,
                launch.block,
                [*copies, *values[buffers:]],
                outputs,
                dynamic_lds_bytes=launch.dynamic_lds_bytes,
                scratch=scratch,
                in_part=outputs,
            )
            for x, old, new in zip(memory, before, copies):
                x[old != new] = new[old != new]
            self._seconds += 1e-3
