"""From AMDGPU assembly to the instructions that a wave runs in one pass round each loop."""

import re
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

_KINDS = {
    "matrix": r"v_(s?mfma|s?wmma)",
    "valu": r"v_",
    "lds_read": r"ds_(read|load)",
    "lds_write": r"ds_(write|store)",
    "lds_other": r"ds_",
    "invalidation": r"buffer_(gl\d_inv|inv|wbinvl1)|global_(wb)?inv",
    "direct_load": r"global_load_lds|buffer_load.* lds\b",
    "load": r"(global|buffer|flat)_load",
    "store": r"(global|buffer|flat)_(store|atomic)",
    "reload": r"scratch_load",
    "spill": r"scratch_store",
    "barrier": r"s_barrier(?!_signal)",
    "priority": r"s_setprio",
}
LOADS = ("load", "direct_load")


def kind_of(instruction: str) -> str:
    matching = (kind for kind, pattern in _KINDS.items() if re.match(pattern, instruction))
    return next(matching, "scalar")


@dataclass(eq=False)
class _Block:
    instructions: list[str] = field(default_factory=list)
    successors: list["_Block"] = field(default_factory=list)


def _blocks(assembly: str) -> list[_Block]:
    """The control-flow graph, with the entry first."""
    blocks, labelled = [_Block()], {}
    for line in assembly.partition(".Lfunc_end")[0].splitlines():
        line = line.partition(";")[0].rstrip()
        if label := re.fullmatch(r"(\.LBB\w+):", line):
            blocks.append(labelled.setdefault(label[1], _Block()))
        elif re.match(r"\s+[a-z]", line):
            blocks[-1].instructions.append(line.strip())
            if re.match(r"\s+s_(c?branch|endpgm)", line):
                blocks.append(_Block())
    for block, following in pairwise(blocks):
        last = "".join(block.instructions[-1:])
        if re.match(r"s_c?branch", last):
            block.successors.append(labelled[last.split()[-1]])
        if not re.match(r"s_(branch|endpgm)", last):
            block.successors.append(following)
    return blocks


def _cut_back_edges(entry: _Block) -> dict[_Block, set[_Block]]:
    """Makes the graph acyclic, and gives each loop's header with the blocks that went back."""
    latches: dict[_Block, set[_Block]] = {}
    seen: set[_Block] = set()

    def visit(block: _Block, ancestors: set[_Block]) -> None:
        seen.add(block)
        for successor in list(block.successors):
            if successor in ancestors:
                latches.setdefault(successor, set()).add(block)
                block.successors.remove(successor)
            elif successor not in seen:
                visit(successor, ancestors | {successor})

    visit(entry, {entry})
    return latches


def _instructions(path: tuple[_Block, ...]) -> list[str]:
    return [instruction for block in path for instruction in block.instructions]


def _usualness(path: tuple[_Block, ...]) -> tuple[int, int, int]:
    kinds = [kind_of(instruction) for instruction in _instructions(path)]
    moves = sum(kind in (*LOADS, "lds_read", "lds_write") for kind in kinds)
    return kinds.count("matrix"), moves, -len(kinds)


def _usual_path(header: _Block, latches: set[_Block]) -> tuple[_Block, ...]:
    @cache
    def onward(block: _Block) -> tuple[_Block, ...]:
        paths = [(block, *rest) for after in block.successors if (rest := onward(after))]
        return max(paths + [(block,)] * (block in latches), key=_usualness, default=())

    return onward(header)


def loops_with(kind: str, assembly: str) -> list[list[str]]:
    """The usual path round each innermost loop that has instructions of this kind."""
    loops = _cut_back_edges(_blocks(assembly)[0])
    paths = {header: _usual_path(header, latches) for header, latches in loops.items()}
    paths = {
        header: path for header, path in paths.items() if kind in map(kind_of, _instructions(path))
    }
    return [_instructions(x) for x in paths.values() if not any(block in paths for block in x[1:])]
