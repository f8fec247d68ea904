"""One instruction, as LLVM spells it and as it is encoded."""

import re
from dataclasses import dataclass, replace
from functools import cache, cached_property

FAMILIES = {"gfx9": "cdna", "gfx11": "rdna3", "gfx12": "rdna4"}
"""tinygrad's names for the instruction sets."""

_REGISTER = re.compile(r"\b([vas])(?:(\d+)|\[(\d+):(\d+)\])(\.[lh])?(?!\w)")
_NAMED_SIZES = {"byte": 1, "short": 2, "dword": 4}


@dataclass(frozen=True)
class Instruction:
    family: str
    text: str
    words: tuple[int, ...]
    has_fnuz: bool = False
    """Whether its chip's 8-bit floats are the FNUZ ones."""

    @cached_property
    def name(self):
        return self.text.split()[0]

    @cached_property
    def operands(self):
        """Without the modifiers that follow the last."""
        parts = self.text.removeprefix(self.name).split(", ")
        return [part.split()[0] for part in parts if part]

    def modifier(self, key):
        found = re.search(rf" {key}:(-?\w+)", self.text)
        return int(found[1], 0) if found else 0

    @cached_property
    def offset(self):
        return self.modifier("offset")

    @cached_property
    def access_bytes(self):
        """What a memory instruction moves for one lane and one address."""
        if found := re.search(r"(byte|short|dword)(?:x(\d+))?", self.name):
            return _NAMED_SIZES[found[1]] * int(found[2] or 1)
        found = re.search(r"_[biuf](\d+)", self.name)
        return int(found[1]) // 8 if found else 4

    def with_field(self, word, first_bit, width, value):
        """The text stays as it is."""
        words = list(self.words)
        words[word] = words[word] & ~((1 << width) - 1 << first_bit) | value << first_bit
        return replace(self, words=tuple(words))


@cache
def register_range(operand):
    """The file and the numbers of `v3`, `a[0:15]` or `s[4:5]`, or None if it is no register."""
    if not (found := _REGISTER.search(operand)):
        return None
    file, only, first, last, _ = found.groups()
    return file, slice(int(only or first), int(only or last) + 1)


def vector_halves(text):
    """A bit for each 16-bit half of the VGPRs and AGPRs that the text names."""
    mask = 0
    for file, only, first, last, half in _REGISTER.findall(text):
        for number in range(int(only or first), int(only or last) + 1) if file != "s" else ():
            mask |= {"": 3, ".l": 1, ".h": 2}[half] << 2 * (number + 256 * (file == "a"))
    return mask
