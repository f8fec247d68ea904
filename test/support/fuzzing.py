"""Seeded damage to bytes, MLIR text and JSON data."""

import copy
import re

import pytest

SEEDS = pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(1, 21))]
)

_TOKEN = re.compile(r'\s+|"[^"\n]*"|[%@!#][\w.]+|(?<=[\d?])x|\d+|[\w.]+|->|.')
_DEBRIS = ['"', "//", "\\", "\0", "é", "<{", "}>", "loc(", "?", "-", "9" * 30, "hip.", "\n"]
_NUMBERS = [0, 0, 1, 2, 3, 5, 64, -1, -2, 2**31, 2**63 - 1, -(2**63)]
_VALUES = [None, True, 2**70, 1.5, 1e308, float("nan"), "", "\0", "\ud800", [], [[]], {}, {"": {}}]


def damaged_bytes(data, chance):
    data = bytearray(data)
    # Headers and tables are at the two ends.
    near = chance.randrange(min(len(data), 128))
    at = chance.choice([near, len(data) - 1 - near, *chance.choices(range(len(data)), k=3)])
    if chance.random() < 0.8:
        data[at] = chance.choice([0, 255, data[at] ^ 1, chance.randrange(256)])
    else:
        data[at : at + chance.choice([0, 1, 4, 5000])] = chance.randbytes(chance.choice([0, 1, 4]))
    return bytes(data)


def damaged_text(text, chance):
    """Most changes keep the syntax, so as to reach the verifier and the passes."""
    way = chance.choice(["number", "number", "everywhere", "everywhere", "alike", "line", "any"])
    if way == "line":
        lines = text.splitlines(keepends=True)
        line = lines.pop(chance.randrange(len(lines)))
        for _ in range(chance.randrange(3)):
            lines.insert(chance.randrange(len(lines) + 1), line)
        return "".join(lines)
    tokens = _TOKEN.findall(text)
    fits = str.isdigit if way == "number" else str.strip if way == "any" else _is_word
    at = chance.choice([n for n, token in enumerate(tokens) if fits(token)] or [0])
    old = tokens[at]
    if way == "any":
        new = chance.choice(["", chance.choice(tokens), chance.choice(_DEBRIS) + old])
    elif old.isdigit():
        new = str(chance.choice([*_NUMBERS, int(old) + 1, int(old) * 2]))
    else:
        new = chance.choice([token for token in tokens if token[0] == old[0]])
    if way == "everywhere":
        return "".join(new if token == old else token for token in tokens)
    return "".join([*tokens[:at], new, *tokens[at + 1 :]])


def _is_word(token):
    return token.isdigit() or len(token.strip()) > 1


def damaged_data(data, chance):
    """A copy with one value removed, repeated, nudged, or replaced by an odd or a like one."""
    data = copy.deepcopy(data)
    places, containers = [], [data]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    container, key = chance.choice(places)
    old = container[key]
    match chance.randrange(6):
        case 0:
            del container[key]
        case 1 if isinstance(container, list):
            container.insert(chance.randrange(len(container)), old)
        case 2 | 3 if type(old) is int:
            container[key] = chance.choice([*_NUMBERS, old - 1, old + 1, old + 16, old * 2])
        case 2 | 3 | 4:
            alike = [parent[k] for parent, k in places if type(parent[k]) is type(old)]
            container[key] = copy.deepcopy(chance.choice(alike))
        case _:
            container[key] = chance.choice(_VALUES + _NUMBERS)
    return data
