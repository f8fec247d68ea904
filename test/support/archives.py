"""A real Program, and editing its file with the checksums kept right."""

import functools
import json
import zipfile

import numpy as np
from support.onnx_models import model_of, node

import rocfuse

REMOVE = object()


@functools.cache
def compiled_layers(arch):
    """Four launches, with packed weights and three intermediates that are all alive at once."""
    nodes = [
        node("Gemm", "x w", "a", transB=1),
        node("Tanh", "a", "b"),
        node("Softmax", "a", "c"),
        node("Add", "b c"),
    ]
    model = model_of(nodes, {"x": (4, 16)}, initializers={"w": np.ones((24, 16), np.float32)})
    return rocfuse.compile(model, arch, fusion="none")


def members_of(path):
    with zipfile.ZipFile(path) as source:
        return {name: source.read(name) for name in source.namelist()}


def write_members(path, members):
    with zipfile.ZipFile(path, "w") as sink:
        for name, data in members.items():
            sink.writestr(name, data)


def edited(members, keys, value):
    """The members with one place in the manifest changed."""
    header = parent = json.loads(members["manifest.json"])
    for key in keys[:-1]:
        parent = parent[key]
    if value is REMOVE:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    return members | {"manifest.json": json.dumps(header)}
