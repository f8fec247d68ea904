"""The cases in Triton, which compiles for AMD with no GPU. This needs neither rocfuse nor PyTorch.

    python -m loops.triton_kernels CASE ARCH

It prints JSON with the assembly. Extents are constants and pointers are aligned and 32 bits in
range, which is all that rocfuse knows too. The configs are the usual ones for each chip.
"""

import json
import sys
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from loops.cases import CASES, HEAD_SIZE, Attention, Case, Convolution, Gemm


@triton.jit
def _tile(M: tl.constexpr, N: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr):
    """The rows and columns of this program. Four rows of tiles go together, for the L2's sake."""
    band, place = tl.program_id(0) // (4 * tl.cdiv(N, TN)), tl.program_id(0) % (4 * tl.cdiv(N, TN))
    height = tl.minimum(tl.cdiv(M, TM) - 4 * band, 4)
    row, column = 4 * band + place % height, place // height
    tl.assume(row >= 0)
    tl.assume(column >= 0)
    return row * TM + tl.arange(0, TM), column * TN + tl.arange(0, TN)


@triton.jit
def _gemm(
    left, right, out,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, NN: tl.constexpr,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
):  # fmt: skip
    rows, columns = _tile(M, N, TM, TN)
    depths = tl.arange(0, TK)
    read_rows = rows if M % TM == 0 else rows % M
    read_columns = columns if N % TN == 0 else columns % N
    lefts = read_rows[:, None] * K + depths[None, :]
    rights = depths[:, None] * (N if NN else 1) + read_columns[None, :] * (1 if NN else K)
    total = tl.zeros((TM, TN), tl.float32)
    for _ in range(K // TK):
        total = tl.dot(tl.load(left + lefts), tl.load(right + rights), total)
        left += TK
        right += TK * (N if NN else 1)
    if K % TK:
        inside = depths < K % TK
        last = tl.load(left + lefts, inside[None, :], 0)
        total = tl.dot(last, tl.load(right + rights, inside[:, None], 0), total)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], total, inside)


@triton.jit
def _convolution(
    image, filters, bias, out,
    BATCH: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr, N: tl.constexpr, STRIDE: tl.constexpr,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
):  # fmt: skip
    OUT: tl.constexpr = (SIDE - 1) // STRIDE + 1
    M: tl.constexpr = BATCH * OUT * OUT
    rows, columns = _tile(M, N, TM, TN)
    depths = tl.arange(0, TK)
    top, left = rows // OUT % OUT * STRIDE - 1, rows % OUT * STRIDE - 1
    corners = ((rows % M // (OUT * OUT) * SIDE + top) * SIDE + left) * C
    taps = columns[None, :] * (9 * C) + depths[:, None]
    total = tl.zeros((TM, TN), tl.float32)
    for step in range(9 * C // TK):
        tap, channel = step // (C // TK), step % (C // TK) * TK
        down, across = tap // 3, tap % 3
        inside = ((top + down).to(tl.uint32) < SIDE) & ((left + across).to(tl.uint32) < SIDE)
        offsets = corners[:, None] + depths[None, :] + ((down * SIDE + across) * C + channel)
        pixels = tl.load(image + offsets, inside[:, None], 0)
        total = tl.dot(pixels, tl.load(filters + taps), total)
        filters += TK
    total = tl.maximum(total + tl.load(bias + columns)[None, :], 0)
    tl.store(out + rows[:, None] * N + columns[None, :], total, rows[:, None] < M)


@triton.jit
def _attend(
    state, queries, rows, keys, values, start, stop,
    HEAD: tl.constexpr, TN: tl.constexpr, DIAGONAL: tl.constexpr,
):  # fmt: skip
    total, weight, peak = state
    SCALE: tl.constexpr = HEAD**-0.5 * 1.4426950408889634
    depths = tl.arange(0, HEAD)
    for first in range(start, stop, TN):
        columns = tl.multiple_of(first, TN) + tl.arange(0, TN)
        scores = tl.dot(queries, tl.load(keys + columns[None, :] * HEAD + depths[:, None]))
        if DIAGONAL:
            scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        shares, decay = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        weight, peak = weight * decay + tl.sum(shares, 1), higher
        tile = tl.load(values + columns[:, None] * HEAD + depths[None, :])
        total = tl.dot(shares.to(tile.dtype), tile, total * decay[:, None])
    return total, weight, peak


@triton.jit
def _attention(
    q, k, v, out,
    LENGTH: tl.constexpr, HEAD: tl.constexpr, CAUSAL: tl.constexpr,
    TM: tl.constexpr, TN: tl.constexpr,
):  # fmt: skip
    head, first = tl.program_id(1) * LENGTH * HEAD, tl.program_id(0) * TM
    rows = first + tl.arange(0, TM)
    offsets = head + rows[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    queries, keys, values = tl.load(q + offsets), k + head, v + head
    weight = tl.zeros((TM,), tl.float32)
    state = tl.zeros((TM, HEAD), tl.float32), weight, weight - float("inf")
    stop = first if CAUSAL else LENGTH
    state = _attend(state, queries, rows, keys, values, 0, stop, HEAD, TN, False)
    if CAUSAL:
        state = _attend(state, queries, rows, keys, values, first, first + TM, HEAD, TN, True)
    tl.store(out + offsets, state[0] / state[1][:, None])


def _choose(case: Case, arch: str) -> tuple[Any, dict[str, int], dict[str, int], dict[str, int]]:
    """The kernel, the problem's constants, the tile and the compiler's options."""
    is_cdna = arch.startswith("gfx9")
    if is_cdna:
        tile = {"TM": 256, "TN": 256, "TK": 64}
        options = {"num_warps": 8, "num_stages": 2, "matrix_instr_nonkdim": 16}
    else:
        tile, options = {"TM": 128, "TN": 128, "TK": 32}, {"num_warps": 4, "num_stages": 2}
    match case:
        case Gemm(m, n, k, right):
            return _gemm, {"M": m, "N": n, "K": k, "NN": right == "nn"}, tile, options
        case Convolution(batch, side, channels, filters, stride):
            problem = {"BATCH": batch, "SIDE": side, "C": channels, "N": filters, "STRIDE": stride}
            return _convolution, problem, tile | {"TN": min(tile["TN"], filters)}, options
        case Attention(length=length, causal=causal):
            tile = {"TM": 128, "TN": 64} if is_cdna else {"TM": 64, "TN": 32}
            options = {"num_warps": 4, "num_stages": 2 if arch == "gfx950" else 1}
            options |= {"waves_per_eu": 2} if is_cdna else {}
            problem = {"LENGTH": length, "HEAD": HEAD_SIZE, "CAUSAL": causal}
            return _attention, problem, tile, options


def build(case: Case, arch: str) -> dict[str, Any]:
    triton.knobs.language.default_fp_fusion = True
    kernel, problem, tile, options = _choose(case, arch)
    constants, pointer = problem | tile, {"f16": "*fp16", "bf16": "*bf16"}[case.dtype]
    signature = {x: "constexpr" if x in constants else pointer for x in kernel.arg_names}
    promises = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
    pointers = range(len(signature) - len(constants))
    source = ASTSource(kernel, signature, constants, {(n,): promises for n in pointers})
    target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    products = tile["TM"] * tile["TN"] * tile.get("TK", 2 * HEAD_SIZE)
    return {
        "assembly": triton.compile(source, target=target, options=options).asm["amdgcn"],
        "config": ",".join(f"{key}={value}" for key, value in (tile | options).items()),
        "slice_products": products // options["num_warps"],
    }


if __name__ == "__main__":
    name, arch = sys.argv[1:]
    json.dump(build(next(case for case in CASES if case.name == name), arch), sys.stdout)
