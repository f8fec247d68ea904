"""The fake GPU, with the kernels of any Program run on the simulator."""

from support.fake_driver import FakeDriver

from rocfuse.checking.simulator.kernel import SimulatedKernel
from rocfuse.runtime.gpu.launcher import Launcher


class SimulatedGpu(FakeDriver):
    """It is for Programs with several plans, whose kernels need no scratch."""

    def __init__(self, monkeypatch):
        super().__init__()
        self._manifests, self._kernels = {}, {}
        unobserved = Launcher.calls

        def calls(launcher, addresses, placement):
            made = unobserved(launcher, addresses, placement)
            self._manifests.update(dict.fromkeys(made, placement.plan.manifest))
            return made

        monkeypatch.setattr(Launcher, "calls", calls)
        monkeypatch.setattr("rocfuse.runtime.program.open_driver", lambda name, number: self)

    def _decode(self, call):
        return call.launch, self._manifests[call], super()._decode(call)[1]

    def copy(self, target, source, size, stream):
        if stream in self.captures:
            self.captures[stream].append((None, None, (target, source, size)))
        else:
            super().copy(target, source, size, stream)

    def execute(self, kernels, stream):
        for launch, manifest, values in kernels:
            if launch is None:
                with self.current():
                    self.copy(*values, stream)
                continue
            arguments = list(values)
            written = [n for n, name in enumerate(launch.args) if name in launch.outputs]
            for number, name in enumerate(launch.args):
                if isinstance(name, str):
                    tensor = manifest.buffers[name].type
                    span = {
                        "writes" if number in written else "reads": [
                            (arguments[number], tensor.bytes)
                        ]
                    }
                    arguments[number] = self.access(stream, **span)[0].view(tensor.dtype.numpy)
            code = manifest.kernels[launch.kernel].target_ir
            if code not in self._kernels:
                self._kernels[code] = SimulatedKernel(code)
            self._kernels[code].launch(launch.grid, launch.block, arguments, written)
            self._seconds += 1e-3
