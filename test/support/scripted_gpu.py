"""A tuning worker on a fake GPU, on which each candidate in turn behaves as a script says.

The script is a JSON list of [behaviour, microseconds] in the file that SCRIPT names. Every kernel
is taken for the f16 product of two SIDE x SIDE matrices.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

SIDE = 64
COMMAND = (sys.executable, "-m", "support.scripted_gpu")
SCRIPT = "SCRIPTED_GPU"


def forbid_the_compiler():
    sys.modules |= dict.fromkeys(["flydsl", "iree", "onnx", "onnx_ir", "sympy"])


def main():
    forbid_the_compiler()
    from support.fake_driver import FakeDriver

    from rocfuse.runtime.gpu import devices
    from rocfuse.support.errors import Error
    from rocfuse.tuning import examiner

    class ScriptedGpu(FakeDriver):
        def load_module(self, image):
            path = Path(os.environ[SCRIPT])
            (self.behaviour, self.microseconds), *rest = json.loads(path.read_text())
            path.write_text(json.dumps(rest))
            self.runs = 0
            return super().load_module(image)

        def launch_graph(self, graph, stream):
            self._seconds += len(graph) * self.microseconds * 1e-6

        def execute(self, kernels, stream):
            [(_, (a, b, out))], size, self.runs = kernels, 2 * SIDE * SIDE, self.runs + 1
            *operands, room = self.access(stream, [(a, size), (b, size)], [(out, size + 2)])
            a, b = (x.view(np.float16).reshape(SIDE, SIDE).astype(float) for x in operands)
            result, product = room[:size].view(np.float16).reshape(SIDE, SIDE), a @ b
            match self.behaviour:
                case "idles":
                    return
                case "idles later" if self.runs > 1:
                    return
                case "hangs":
                    time.sleep(60)
                case "dies":
                    print("Memory access fault by GPU", file=sys.stderr, flush=True)
                    os._exit(134)
                case "faults":
                    raise Error("hipErrorIllegalAddress")
                case "wrong tile":
                    product[16:32, 48:] += 0.01
                case "overruns":
                    room[size:] = 0
                case "spoils an input":
                    operands[0][:], product[:] = 0, 0
            result[:] = product

    devices.open_driver = lambda name, number=None: ScriptedGpu()
    examiner.serve(*sys.argv[1:])


if __name__ == "__main__":
    main()
