"""Writes a tuning bundle for sm_90 in which three candidates are sabotaged, to see them lose.

    python benchmarks/planted.py planted.zip
    rocfuse tune planted.zip --database planted.db     # on the GPU

The default comes first and the honest candidates last. The hang ends by itself after 6 seconds.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import rocfuse
from rocfuse.checking.selftest.graphs import graph, single
from rocfuse.tuning import bundle

_FIRST_LOAD = r"ld\.param\.[bu]64\s+(%\w+), \[\w+_param_0\];"

SABOTAGE = {
    "writes nothing": r"\g<0> ret;",
    "reads the wrong operand in one tile": r"""\g<0> {
        .reg .b32 tile; .reg .pred is_it;
        mov.u32 tile, %ctaid.x; setp.eq.u32 is_it, tile, 3; @is_it add.s64 \1, \1, 16; }""",
    "hangs": r"""\g<0> {
        .reg .b64 now, end; .reg .pred is_early;
        mov.u64 end, %globaltimer; add.u64 end, end, 6000000000;
        WAIT: mov.u64 now, %globaltimer; setp.lt.u64 is_early, now, end; @is_early bra WAIT; }""",
}


def sabotaged(candidate, code):
    [manifest] = candidate.manifests
    [(name, kernel)] = manifest.kernels.items()
    ptx, count = re.subn(_FIRST_LOAD, code, kernel.binary.decode(), count=1)
    assert count, "the PTX never loads its first argument"
    kernels = {name: replace(kernel, binary=ptx.encode(), cubin=b"")}
    return replace(candidate, manifests=(replace(manifest, kernels=kernels),))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    path = parser.parse_args().output
    model = graph(single("hip.matmul", transB=1), "1024x128xf16", "1024x128xf16")
    rocfuse.tune(model, "sm_90", prepare=path)
    honest = bundle.Bundle(path)
    subject, (default, *others) = honest.read(0)
    for number, (fault, code) in enumerate(SABOTAGE.items()):
        others[number] = sabotaged(others[number], code)
        print(f"{fault}: {others[number].config}")
    bundle.write(path, "sm_90", honest.index.generator, [(subject, [default, *others])])


if __name__ == "__main__":
    main()
