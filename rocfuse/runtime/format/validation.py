"""Checks that a manifest's parts agree, so that no launch or packing step can go astray."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rocfuse.runtime.format import lifetimes, packing, signatures
from rocfuse.runtime.format.manifest import (
    ALIGNMENT,
    MAX_BLOCK_THREADS,
    Buffer,
    Launch,
    Manifest,
    PackingStep,
)
from rocfuse.runtime.format.persistent_checks import check_persistent
from rocfuse.runtime.format.template import Stage, Template, TypeForm
from rocfuse.runtime.format.template_checks import check_template
from rocfuse.support.errors import Error
from rocfuse.types import limits
from rocfuse.types.arrays import BINARY
from rocfuse.types.datatypes import DType, Shape, TensorType
from rocfuse.types.state import FAILED, length_buffer

MAX_RANK = 2 * limits.MOST_AXES
MAX_EXPLANATION_DEPTH = 64


def validate(manifest: Manifest, literals: Mapping[str, TensorType]) -> None:
    arrays = _packing_types(manifest, literals)
    for name, buffer in manifest.buffers.items():
        _require(name == buffer.name, f"buffer {buffer.name!r} is listed as {name!r}")
        if buffer.role == "weight":
            _check_weight(buffer, arrays)
    for name, kernel in manifest.kernels.items():
        _require(name == kernel.name, f"kernel {kernel.name!r} is listed as {name!r}")
        _require(name.isprintable() and name != "", f"{name!r} cannot name a kernel")
        _require(len(kernel.binary) > 0, f"kernel {name!r} has no code")
    _check_faults(manifest)
    _check_broadcasting(manifest)
    _check_state(manifest)
    validate_plan(manifest)
    template, fallback = manifest.template, manifest.fallback
    if template is not None:
        reads_back = any(stage.reads or stage.controls for stage in template.stages)
        _require(bool(template.symbols) or reads_back, "its template has no symbols")
        check_template(template, manifest)
    if fallback is not None:
        symbols = template.symbols if template else ()
        _require(fallback.symbols == symbols, "its fallback has other symbols")
        stages = template.stages if template else (Stage(len(fallback.dispatches)),)
        _require(fallback.stages == stages, "its fallback has other stages")
        _check_same_tensors(fallback, manifest)
        check_template(fallback, manifest)
    if manifest.persistent is not None:
        try:
            check_persistent(manifest.persistent, manifest)
        except Error as problem:
            raise Error(f"invalid program: its persistent kernel {problem.message}") from None
    _check_explanation(manifest)


def _check_broadcasting(manifest: Manifest) -> None:
    if (broadcasting := manifest.broadcasting) is None:
        return
    inputs = manifest.types("input")
    for name, axis in (place for axes in broadcasting.axes for place in axes):
        is_there = name in inputs and 0 <= axis < inputs[name].rank
        _require(is_there, f"it broadcasts axis {axis} of {name!r}, which no input has")
    for group in broadcasting.not_all_one:
        is_listed = bool(group) and all(0 <= n < len(broadcasting.axes) for n in group)
        _require(is_listed, "it limits the broadcasting of an extent that it does not list")


def _check_state(manifest: Manifest) -> None:
    types, word = manifest.types("state"), TensorType((), DType.I64)
    symbols = {x.name for x in manifest.template.symbols} if manifest.template else ()
    words = {FAILED} & types.keys()
    for form in manifest.state or ():
        _require(form.buffer in types, f"its state {form.buffer!r} has no buffer")
        if form.length is not None:
            is_cache = form.length in symbols and 0 <= form.axis < types[form.buffer].rank
            _require(is_cache, f"its cache {form.buffer!r} has no such axis or length")
            words.add(length_buffer(form.length))
    listed = [*words, *(form.buffer for form in manifest.state or ())]
    is_whole = sorted(listed) == sorted(types) and all(types[name] == word for name in words)
    _require(is_whole, "its buffers of state are not those that it lists")


def validate_plan(manifest: Manifest) -> None:
    """The part of `validate` that the symbols' values can change."""
    for buffer in manifest.buffers.values():
        if buffer.role != "weight":
            _check_buffer(buffer, manifest.workspace_bytes)
    is_sane = 0 <= manifest.workspace_bytes <= limits.MOST_TENSOR_BYTES
    _require(is_sane, "the workspace's size is out of range")
    for index, launch in enumerate(manifest.launches):
        _check_launch(launch, f"launch {index}", manifest)
    written = {name for launch in manifest.launches for name in launch.outputs} | manifest.linked
    for name, type in manifest.types("output").items():
        _require(name in written or not type.size, f"no launch writes output {name!r}")


def validate_stored(manifest: Manifest, literals: Mapping[str, TensorType]) -> None:
    """`validate`, and what only a manifest from a file can get wrong."""
    validate(manifest, literals)
    signatures.check_launches(manifest)
    lifetimes.check_order(manifest)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Error(f"invalid program: {complaint}")


def bytes_of(type: TensorType, what: str = "a buffer") -> int:
    """The size of a type that has no symbols, if it is one that a buffer can have."""
    span = size = type.dtype.bytes
    for extent in type.shape:
        if extent < 0:
            raise Error(f"invalid program: {what} has a negative or unknown extent")
        size *= extent
        span *= extent or 1
    if span > limits.MOST_TENSOR_BYTES:
        raise Error(f"invalid program: {what} is too large")
    return size


def _check_type(type: TensorType, what: str) -> None:
    _require(type.rank <= MAX_RANK, f"{what} has more than {MAX_RANK} axes")
    bytes_of(type, what)


def _check_same_tensors(fallback: Template, manifest: Manifest) -> None:
    for name, buffer in manifest.buffers.items():
        if buffer.role in ("input", "output", "carried", "state"):
            own = manifest.template.types[name] if manifest.template else TypeForm.of(buffer.type)
            _require(fallback.types.get(name) == own, f"its fallback has another type for {name!r}")


def _check_buffer(buffer: Buffer, workspace_bytes: int) -> None:
    what, type = f"buffer {buffer.name!r}", buffer.type
    _check_type(type, what)
    if buffer.role == "workspace":
        inside = 0 <= buffer.offset <= workspace_bytes - type.bytes
        _require(inside, f"{what} lies outside the workspace")
        _require(buffer.offset % ALIGNMENT == 0, f"{what} is not aligned to {ALIGNMENT} bytes")
    elif buffer.role == "flags":
        _require(type.dtype is DType.I32, f"{what} holds flags, which are i32 and not {type.dtype}")


def _check_faults(manifest: Manifest) -> None:
    checks = manifest.checks or {}
    wanted = {name: TensorType((len(x),), DType.I64) for name, x in checks.items() if x}
    is_paired = wanted == manifest.types("faults") and len(wanted) == len(checks)
    _require(is_paired, "its buffers of faults do not have one i64 for each of its checks")


def _check_weight(buffer: Buffer, arrays: Mapping[str, TensorType]) -> None:
    what, type = f"buffer {buffer.name!r}", buffer.type
    _check_type(type, what)
    _require(buffer.name in arrays, f"{what} is no parameter, literal or packing result")
    source = arrays[buffer.name]
    same = (source.shape, source.dtype.numpy) == (type.shape, type.dtype.numpy)
    _require(same, f"{what} is a {type}, but its contents are a {source}")


def check_numbers(launch: Launch, integers: Iterable[int]) -> None:
    """What the symbols' values can change in a launch. An Error's message is a clause."""
    if min(launch.grid) <= 0 or max(launch.grid) >= 2**31:
        raise Error(f"has the grid {launch.grid}")
    if launch.bytes_read < 0 or launch.bytes_written < 0:
        raise Error("has negative traffic")
    for integer in integers:
        if not -(2**63) <= integer < 2**63:
            raise Error("has an integer of more than 64 bits")


def _check_launch(launch: Launch, what: str, manifest: Manifest) -> None:
    _require(launch.kernel in manifest.kernels, f"{what} has unknown kernel {launch.kernel!r}")
    try:
        check_numbers(launch, (x for x in launch.args if not isinstance(x, str)))
    except Error as problem:
        raise Error(f"invalid program: {what} {problem.message}") from None
    fits = min(launch.block) > 0 and math.prod(launch.block) <= MAX_BLOCK_THREADS
    _require(fits, f"{what} has the block {launch.block}")
    _require(0 <= launch.dynamic_lds_bytes < 2**31, f"{what} has an LDS size out of range")
    for arg in launch.args:
        if isinstance(arg, str):
            _require(arg in manifest.buffers, f"{what} has unknown buffer {arg!r}")
    for name in launch.outputs:
        _require(name in launch.args, f"{what} writes {name!r}, which is not an argument")
        role = manifest.buffers[name].role
        _require(
            role in ("output", "carried", "workspace", "state"),
            f"{what} writes the {role} {name!r}",
        )
    _check_scratch(launch, what, manifest)


def _check_scratch(launch: Launch, what: str, manifest: Manifest) -> None:
    for name in launch.scratch:
        _require(name in launch.args, f"{what} has the scratch {name!r}, which is not an argument")
        _require(name not in launch.outputs, f"{what} has {name!r} as both output and scratch")
        role = manifest.buffers[name].role
        is_scratch = role in ("workspace", "flags", "faults") or (role, name) == ("state", FAILED)
        _require(is_scratch, f"{what} uses the {role} {name!r} as scratch")
    for arg in launch.args:
        if isinstance(arg, str) and (role := manifest.buffers[arg].role) in ("flags", "faults"):
            _require(arg in launch.scratch, f"{what} does not list the {role} {arg!r} as scratch")


def _check_explanation(manifest: Manifest) -> None:
    kernels = manifest.explanation.get("kernels", {})
    launches = manifest.explanation.get("launches", [])
    _require(
        isinstance(kernels, Mapping)
        and isinstance(launches, list | tuple)
        and all(isinstance(notes, Mapping) for notes in (*kernels.values(), *launches)),
        "the explanation of a kernel or a launch is not an object",
    )
    level: list[object] = [manifest.explanation]
    for _ in range(MAX_EXPLANATION_DEPTH):
        groups = (item.values() if isinstance(item, Mapping) else item for item in level)
        level = [
            child
            for group in groups
            for child in group  # type: ignore[attr-defined]
            if isinstance(child, dict | list | tuple)
        ]
    _require(not level, "the explanation is nested too deeply")


def _packing_types(manifest: Manifest, literals: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """The type of every parameter, literal and packing result."""
    arrays: dict[str, TensorType] = {}

    def define(name: str, type: TensorType) -> None:
        _require(name not in arrays, f"weight {name!r} is defined twice")
        _check_type(type, f"weight {name!r}")
        arrays[name] = type

    for name, type in (*manifest.parameters.items(), *literals.items()):
        define(name, type)
    for step in manifest.packing:
        what = f"packing step {step.result!r}"
        _require(step.op in packing.OPS, f"{what} has unknown op {step.op!r}")
        for name in step.inputs:
            _require(name in arrays, f"{what} reads {name!r}, which nothing before it defines")
        define(step.result, step.type)
        inputs = [arrays[name] for name in step.inputs]
        _require(
            _operands_fit(step, inputs) and _shapes_fit(step, [type.shape for type in inputs]),
            f"{what} cannot {step.op} ({', '.join(map(str, inputs))}) into a {step.type} "
            f"with the attributes {dict(step.attributes)}",
        )
    return arrays


def _operands_fit(step: PackingStep, inputs: Sequence[TensorType]) -> bool:
    arity = max(1, len(inputs)) if step.op == "concat" else 2 if step.op in BINARY else 1
    dtype = step.type.dtype
    if len(inputs) != arity or not packing.takes(step.op, inputs[0].dtype, dtype):
        return False
    return step.op == "cast" or all(type.dtype.numpy == dtype.numpy for type in inputs)


def _shapes_fit(step: PackingStep, shapes: Sequence[Shape]) -> bool:
    source, result = shapes[0], step.type.shape
    rank = len(result)

    def per_axis(*keys: str) -> list[tuple[int, ...]] | None:
        """For each axis: the source's extent, the result's, and the attributes' entries."""
        lists = [step.attributes.get(key) for key in keys]
        columns = [c for c in lists if isinstance(c, list | tuple) and len(c) == rank]
        if len(source) != rank or len(columns) != len(keys):
            return None
        if not all(type(n) is int for column in columns for n in column):
            return None
        return list(zip(source, result, *columns))

    match step.op:
        case "reshape":
            return math.prod(source) == math.prod(result)
        case "cast":
            return source == result
        case "unpack":
            bits = step.attributes.get("bits")
            is_legal = type(bits) is int and bits in (2, 4)
            return is_legal and math.prod(source) == -(
                -math.prod(result) * step.attributes["bits"] // 8
            )
        case "reduce_max" | "reduce_sum":
            return len(source) == rank and 0 not in source and _broadcasts(result, source)
        case "transpose":
            axes = per_axis("perm")
            if axes is None or sorted(axis for _, _, axis in axes) != list(range(rank)):
                return False
            return all(size == source[axis] for _, size, axis in axes)
        case "slice":
            axes = per_axis("starts", "steps")
            return axes is not None and all(_slice_fits(*axis) for axis in axes)
        case "pad":
            axes = per_axis("before")
            return axes is not None and all(0 <= before <= size - n for n, size, before in axes)
        case "concat":
            axis = step.attributes.get("axis")
            if type(axis) is not int or not all(-rank <= axis < rank == len(s) for s in shapes):
                return False
            others = [k for k in range(rank) if k != axis % rank]
            aligned = all(shape[k] == result[k] for shape in shapes for k in others)
            return aligned and sum(shape[axis] for shape in shapes) == result[axis]
        case _:
            return all(_broadcasts(shape, result) for shape in shapes)


def _slice_fits(extent: int, size: int, start: int, step: int) -> bool:
    last = start + (size - 1) * step
    return step != 0 and (size == 0 or (0 <= start < extent and 0 <= last < extent))


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1]))
