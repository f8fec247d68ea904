"""Checking a node against ONNX's definition of its op, and finding the op's function body."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.defs import OpSchema

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.loading import TYPE_CODES, dtype_of
from rocfuse.frontends.onnx.node import Node, Rule
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import Symbolic

OLDEST_OPSET = 7
"""Earlier opsets broadcast by other rules. An op that this one left unchanged may be older."""
NEWEST_OPSET = 29
"""The last that the rules were written against."""

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")

Attributes = Mapping[str, onnx.AttributeProto]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def find_schema(op_type: str, domain: str, opsets: Mapping[str, int]) -> OpSchema | None:
    if not onnx.defs.has(op_type, domain):
        return None
    require(domain in opsets, f"is of the domain '{domain}', which the model does not import")
    version = min(max(opsets[domain], 0), 2**31 - 1)
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None
    if not domain:
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        is_outdated = version < OLDEST_OPSET and (
            onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version > version
        )
        supported = f"opsets {OLDEST_OPSET} to {newest} are supported"
        supported += "; convert the model with onnx.version_converter"
        require(version <= newest and not is_outdated, f"is of opset {version}, but {supported}")
    return schema


def read_attributes(given: Attributes, schema: OpSchema | None, rule: Rule) -> dict[str, Any]:
    # A leading "__" marks a tool's own note, and an empty `auto_pad` is the default to onnxruntime.
    given = {
        name: attribute
        for name, attribute in given.items()
        if name[:2] != "__" and not (name == "auto_pad" and _value(attribute) == "")
    }
    values = {name: _value(attribute) for name, attribute in given.items()}
    if schema is None:
        for name, value in values.items():
            require(name in (rule.defaults or ()), f"has the unsupported attribute '{name}'")
            default = (rule.defaults or {})[name]
            kinds = (int, float) if isinstance(default, float) else type(default)
            require(isinstance(value, kinds), f"has the wrong type for '{name}'")
        values = {**(rule.defaults or {}), **values}
    else:
        declared: Mapping[str, Any] = schema.attributes
        for name, attribute in given.items():
            require(name in declared, f"has the unknown attribute '{name}'")
            is_typed = attribute.type == declared[name].type.value
            require(is_typed, f"has the wrong type for the attribute '{name}'")
        for name, formal in declared.items():
            if name not in given:
                require(not formal.required, f"needs the attribute '{name}'")
                if (default := formal.default_value).type:
                    values[name] = _value(default)
    for name, supported in rule.choices.items():
        if name in values and values[name] not in supported:
            raise Error(f"has the unsupported {name} = {values[name]!r}")
    for name in _TYPE_ATTRIBUTES:
        if values.get(name):
            dtype_of(values[name])
    return values


def _value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def check_input_count(node: onnx.NodeProto, schema: OpSchema) -> None:
    count = len(node.input)
    require(count >= schema.min_input, f"needs {schema.min_input} inputs, but has {count}")
    require(not any(node.input[schema.max_input :]), f"takes at most {schema.max_input} inputs")


def check_input_kinds(node: Node) -> None:
    """Each input must be a float, an integer or a boolean as the schema says, but of any width."""
    formals = node.schema.inputs if node.schema else []
    for number, x in enumerate(node.inputs if formals else ()):
        if isinstance(x, Tensor):
            formal = formals[min(number, len(formals) - 1)]
            kind = "float" if x.dtype.is_float else "bool" if x.dtype.is_bool else "int"
            if not any(kind in spelling for spelling in formal.types):
                raise Error(f"does not take {x.dtype} for '{formal.name}'")


def has_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def function_body(node: Node, given: Attributes, opset: int) -> onnx.FunctionProto:
    """The definition of a standard op in terms of others."""
    schema: Any = node.schema
    is_fixed = schema.has_function
    versions = (
        schema.function_opset_versions
        if is_fixed
        else schema.context_dependent_function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    function = onnx.FunctionProto()
    if is_fixed:
        function.ParseFromString(schema.get_function_with_opset_version(version))
        return function
    names = [f"input{n}" if node.has(n) else "" for n in range(len(node.inputs))]
    call = onnx.helper.make_node(node.op_type, names, node.output_names, domain=schema.domain)
    for name, attribute in given.items():
        copy = call.attribute.add()
        copy.CopyFrom(attribute)
        copy.name = name
    types = [type_of(node.optional(n)).SerializeToString() for n in range(len(names))]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as problem:
        raise Error(f"is not valid: {problem}") from None
    function.ParseFromString(body)
    require(function.node, "has inputs or attributes that ONNX's definition of it does not cover")
    return function


def type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [str(n) if isinstance(n, Symbolic) else n for n in x.shape]
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[x.dtype], shape)
