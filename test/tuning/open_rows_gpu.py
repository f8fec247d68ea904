"""Like `support.scripted_gpu`, for f16 products with any number of rows, by a SIDE x SIDE matrix.

Each launch's rows, grid and scalars are appended to the script's file with the suffix `.log`.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from support.scripted_gpu import SCRIPT, SIDE, forbid_the_compiler

TILE = 16


def main():
    forbid_the_compiler()
    from support.fake_driver import FakeDriver

    from rocfuse.runtime.gpu import devices
    from rocfuse.tuning import examiner

    script, row_bytes = Path(os.environ[SCRIPT]), 2 * SIDE

    class OpenRowsGpu(FakeDriver):
        def load_module(self, image):
            (self.behaviour, self.microseconds), *rest = json.loads(script.read_text())
            script.write_text(json.dumps(rest))
            return super().load_module(image)

        def launch_graph(self, graph, stream):
            self._seconds += len(graph) * self.microseconds * 1e-6

        def launch(self, call, stream):
            _, (a, b, out, *scalars) = self._decode(call)
            start = max(start for start in self.allocations if start <= a)
            rows = (self.allocations[start].size - 2 * (a - start)) // row_bytes
            with script.with_suffix(".log").open("a") as log:
                print(json.dumps([rows, call.launch.grid[0], scalars]), file=log)
            # Up to the end of a tile, as far as the margin goes.
            past = min(-rows % TILE, (a - start) // row_bytes)
            size = (rows + past) * row_bytes
            views = self.access(stream, [(a, size), (b, SIDE * row_bytes)], [(out, size)])
            a, b, result = (x.view(np.float16).reshape(-1, SIDE) for x in views)
            product = a.astype(float) @ b.astype(float)
            match self.behaviour:
                case "skips the last tile":
                    rows -= rows % TILE if rows > TILE else 0
                case "stores the whole tile":
                    result[rows:] = 0
                case "adds what lies past its input":
                    product[rows - 1] += product[rows:].sum(0)
                case "dies on one row" if rows == 1:
                    os._exit(134)
            result[:rows] = product[:rows]

    devices.open_driver = lambda name, number=None: OpenRowsGpu(capacity=1 << 24)
    examiner.serve(*sys.argv[1:])


if __name__ == "__main__":
    main()
