"""Walking a model's graph, subgraphs and functions, and applying the rule of each node.

Only what the outputs need is walked. The walk goes on past a node that fails, with stand-ins for
its results, so that one error can list every problem.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx
from onnx.defs import OpSchema

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx import schemas
from rocfuse.frontends.onnx.draws import Draws
from rocfuse.frontends.onnx.initializers import Initializer, Initializers, name_of, stored_in
from rocfuse.frontends.onnx.liveness import Body, label_of, names_of, needs
from rocfuse.frontends.onnx.loading import require_text
from rocfuse.frontends.onnx.node import Calls, Node, Outline, Rule, SubgraphCall, Unrolling, Value
from rocfuse.frontends.onnx.problems import Problems, traced
from rocfuse.frontends.onnx.rules.table import EXPANDED_IN_F32, RULES
from rocfuse.frontends.onnx.stand_ins import (
    Blocked,
    Slot,
    StandIns,
    blocked,
    is_genuine,
    tensors_in,
    unblocked,
)
from rocfuse.frontends.vocabulary.functions import Function, Scope
from rocfuse.frontends.vocabulary.operations import cast
from rocfuse.frontends.vocabulary.tensors import Tensor, placeholder
from rocfuse.support.errors import Error

_DEEPEST_NESTING = 200
_MOST_NODES = 1_000_000


class TooLarge(Error):
    """The import ends at once, as every further node would fail so."""


@dataclass(frozen=True)
class Frame:
    """One use of a graph or of a function's body."""

    body: Body
    values: ChainMap[str, Slot | Initializer]
    opsets: Mapping[str, int]
    attributes: schemas.Attributes
    """The attributes of the enclosing function's call."""
    scope: Scope
    problems: Problems
    draws: Draws
    wanted: Collection[int] | None = None
    """The outputs that the caller reads, if not all. A placeholder is given for each other."""
    prefix: str = ""
    owner: tuple[str, str] | None = None
    """The type and name of the standard op that the body defines; its nodes are not the user's."""
    is_certain: bool = True

    @cached_property
    def declared(self) -> dict[str, onnx.TypeProto]:
        """The types that the model gives its intermediate values."""
        return {info.name: info.type for info in self.body.value_info}


Walk = Generator[Frame, list[Slot], list[Slot]]


class Conversion:
    def __init__(self, model: onnx.ModelProto, initializers: Initializers, unrolling: Unrolling):
        self.draws = Draws()
        self._model, self._unrolling = model, unrolling
        self._initializers = initializers
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._nodes_seen = 0
        self._stand_ins = StandIns()

    def run(self, inputs: Mapping[str, Slot], scope: Scope, problems: Problems) -> list[Slot]:
        """Convert the graph and return its outputs."""
        opsets = schemas.opsets_of(self._model)
        frame = Frame(
            self._model.graph, ChainMap(dict(inputs)), opsets, {}, scope, problems, self.draws
        )
        return list(self._complete(self._walk(frame)))

    def _complete(self, walk: Generator[Frame, list[Slot], Any]) -> Any:
        """Walk each frame that `walk` asks for, without recursion, and return its result."""
        stack = [walk]
        answer: Any = None
        while stack:
            try:
                stack.append(self._walk(stack[-1].send(answer)))
                answer = None
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
            if len(stack) > _DEEPEST_NESTING:
                raise TooLarge(
                    f"functions are recursive, or nest more than {_DEEPEST_NESTING} deep"
                )
            if self._nodes_seen > _MOST_NODES:
                raise TooLarge(f"functions and loops expand to more than {_MOST_NODES} nodes")
        return answer

    def _walk(self, frame: Frame) -> Walk:
        body = frame.body
        if isinstance(body, onnx.GraphProto):
            for initializer in stored_in(body):
                frame.values.maps[0].setdefault(name_of(initializer), initializer)
        self._nodes_seen += 1 + len(body.node)
        wanted = range(len(body.output)) if frame.wanted is None else frame.wanted
        needed = needs(body, wanted)
        for proto in needed.nodes:
            require_text(proto.name, proto.op_type, proto.domain, *proto.output)
            label = frame.owner[1] if frame.owner else frame.prefix + label_of(proto)
            names = [name if name in needed.names else "" for name in proto.output]
            if body is self._model.graph:
                frame.problems.value = next(filter(None, names))
            results: list[Slot]
            try:
                results = yield from self._convert(frame, proto, names, label)
            except TooLarge:
                raise
            except Error as error:
                frame.problems.add(
                    _subject(frame, proto), traced(error, frame.scope.origins), label
                )
                results = self._failed(frame, proto, self._inputs_so_far(frame, proto))
            frame.values.update((name, x) for name, x in zip(names, results) if name)
            frame.scope.record(tensors_in(results), label)
        outputs: list[Slot] = []
        for number, name in enumerate(names_of(body.output)):
            if number not in wanted:
                outputs.append(placeholder())
                continue
            try:
                outputs.append(self._read(frame, name))
            except Error as error:
                frame.problems.add(f"output '{name}'", error)
                outputs.append(Blocked())
        return outputs

    def _read(self, frame: Frame, name: str) -> Slot:
        if not name:
            return None
        require(name in frame.values, f"reads '{name}', which nothing before it defines")
        value = frame.values[name]
        return self._initializers.tensor(value) if isinstance(value, Initializer) else value

    def _inputs_so_far(self, frame: Frame, proto: onnx.NodeProto) -> list[Slot]:
        inputs: list[Slot] = []
        for name in proto.input:
            try:
                inputs.append(self._read(frame, name))
            except Error:
                inputs.append(Blocked())
        return inputs

    def _failed(self, frame: Frame, proto: onnx.NodeProto, inputs: list[Slot]) -> list[Slot]:
        return [*self._stand_ins.results(proto, inputs, frame.declared, frame.opsets)]

    def _convert(self, frame: Frame, proto: onnx.NodeProto, names: list[str], label: str) -> Walk:
        """`names` are the node's outputs, with those that nothing reads left out."""
        domain = schemas.domain_of(proto.domain)
        given = _resolve_attributes(proto, frame.attributes)
        wanted = [number for number, name in enumerate(names) if name]
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            arguments = [self._read(frame, name) for name in proto.input]
            require(len(arguments) <= len(function.input), "has more inputs than its function")
            attributes = {a.name: a for a in function.attribute_proto} | given
            inner = _function_frame(function, arguments, frame, attributes)
            return _checked((yield replace(inner, wanted=wanted, prefix=f"{label}/")), names)

        schema = schemas.find_schema(proto.op_type, domain, frame.opsets)
        rule = RULES.get(f"{domain}.{proto.op_type}" if domain else proto.op_type)
        if rule is None and schema is not None and schemas.has_function(schema):
            rule = Rule(lambda node: _expand(node, given, frame.opsets[domain]))
        if rule is None:
            yield from self._survey(frame, given)
            raise Error("is not supported")
        if schema is not None:
            schemas.check_input_count(proto, schema)
        elif rule.defaults is None:
            raise Error(f"does not exist in opset {frame.opsets.get(domain)}")
        values = schemas.read_attributes(given, schema, rule)
        unread = rule.unread(values, len(proto.input), wanted)
        inputs = [
            placeholder() if number in unread else self._read(frame, name)
            for number, name in enumerate(proto.input)
        ]
        if (usable := unblocked(inputs)) is None:
            yield from self._survey(frame, given)
            return self._failed(frame, proto, inputs)

        version = schema.since_version if schema else 1
        shared = self._initializers, frame.scope
        node = Node(proto.op_type, version, usable, names, values, schema, *shared, label)
        node.is_certain, node.owner = frame.is_certain, frame.owner[0] if frame.owner else None
        node.draws, node.unrolling = frame.draws, self._unrolling
        schemas.check_input_kinds(node)
        doubts = [x for x in inputs if isinstance(x, Blocked)]
        results: Any = None
        try:
            if rule.covers(node):
                results = rule.convert(node)
            else:
                results = _expand(node, given, frame.opsets[domain])
            if isinstance(results, Generator):
                results = yield from self._serve(results, frame, node, given, doubts)
        except Error as error:
            if isinstance(error, TooLarge) or is_genuine(error, doubts):
                raise
            results = None
        if results is None:
            return self._failed(frame, proto, inputs)
        results = _checked([results] if isinstance(results, Tensor) else results, names)
        return blocked(results, doubts)

    def _serve(
        self,
        calls: Calls,
        frame: Frame,
        node: Node,
        given: schemas.Attributes,
        doubts: list[Blocked],
    ) -> Generator[Frame, list[Slot], Any]:
        """Convert the bodies that a rule asks for. Returns None if one gives no types to go on.

        `doubts` are the stand-ins that the rule has been given, and the bodies may add to them.
        """
        answer: Any = None
        while True:
            try:
                call = calls.send(answer)
            except StopIteration as finished:
                return finished.value
            if isinstance(call, Outline):
                answer = self._outline(call, frame, node, given, doubts)
                continue
            arguments = blocked(call.arguments, doubts)
            if isinstance(call.body, onnx.GraphProto):
                inner = _subgraph_frame(call.body, arguments, frame)
                inner = replace(inner, is_certain=frame.is_certain and call.is_certain)
                if call.trip is not None:
                    inner = replace(inner, draws=frame.draws.on_trip(call.trip))
            else:
                attributes = {**_defaults(node.schema), **given}
                inner = _function_frame(call.body, arguments, frame, attributes)
                inner = replace(inner, owner=frame.owner or (node.op_type, node.label))
            answer = yield replace(
                inner, wanted=node.wanted if call.wanted is None else call.wanted
            )
            failures = [x for x in answer if isinstance(x, Blocked)]
            if failures and call.may_fail:
                answer = []
            elif failures:
                doubts += failures
                if (answer := unblocked(answer)) is None:
                    others = {} if call.is_certain else given
                    yield from self._survey(frame, others, but=call.body)
                    return None

    def _outline(
        self,
        request: Outline,
        frame: Frame,
        node: Node,
        given: schemas.Attributes,
        doubts: list[Blocked],
    ) -> Function | None:
        """An assumption that the subgraph needs starts it again, and nothing outside it."""
        symbols = frame.scope.nested_symbols()
        names = sorted(needs(request.body, request.wanted).captured)
        captured = {name: frame.values[name] for name in names if name in frame.values}

        def attempt() -> tuple[Function | None, Problems, list[Blocked]]:
            scope, problems = Scope(symbols, frame.scope.depth + 1), frame.problems.nested(symbols)
            own = [scope.argument(*pair) for pair in request.carried]
            values = ChainMap({name: _captured(x, scope) for name, x in captured.items()})
            inner = replace(frame, values=values, scope=scope, problems=problems, is_certain=False)
            inner = replace(inner, draws=frame.draws.inside(scope))
            part = replace(node, inputs=[*own, *map(scope.capture, request.shared)], scope=scope)
            failures = list(doubts)
            try:
                results = self._complete(
                    self._serve(request.convert(part), inner, part, given, failures)
                )
            except TooLarge:
                raise
            except Error as error:
                if is_genuine(error, failures):
                    problems.add(node.op_type, error, node.label)
                return None, problems, failures
            scope.record(results or (), node.label)
            return None if results is None else scope.function(own, results), problems, failures

        function, problems, failures = symbols.settle(attempt)
        if request.may_fail and problems and (function is None or len(failures) > len(doubts)):
            return None
        frame.problems.extend(problems)
        doubts[:] = failures
        return function

    def _survey(
        self, frame: Frame, given: schemas.Attributes, but: Body | None = None
    ) -> Generator[Frame, Any, None]:
        """Look for more problems in the subgraphs of a node that cannot be converted."""
        for attribute in given.values():
            if attribute.HasField("g") and attribute.g is not but:
                yield _subgraph_frame(attribute.g, [Blocked()] * len(attribute.g.input), frame)


def _captured(value: Slot | Initializer, scope: Scope) -> Slot | Initializer:
    """What stands in `scope` for a value of the function around it."""
    if isinstance(value, Blocked):
        inner: Any = _captured(value.stand_in(), scope)
        return Blocked(lambda: inner, value.follows_guess)
    if isinstance(value, tuple):
        return tuple(map(scope.capture, value))
    return scope.capture(value) if isinstance(value, Tensor) else value


def _expand(node: Node, given: schemas.Attributes, opset: int) -> Calls:
    """The rule of a standard op that has no other: ONNX's own definition of it."""
    wide = node.widened() if node.op_type in EXPANDED_IN_F32 else node
    results: list[Value] = yield SubgraphCall(
        schemas.function_body(wide, given, opset), wide.inputs
    )
    if wide is node:
        return results
    return [cast(x, node.x.dtype) if isinstance(x, Tensor) else x for x in results]


def _function_frame(
    function: onnx.FunctionProto, arguments: list[Slot], caller: Frame, given: schemas.Attributes
) -> Frame:
    values: dict[str, Slot | Initializer] = dict.fromkeys(function.input)
    values.update(zip(function.input, arguments))
    opsets = {**caller.opsets, **schemas.opsets_of(function)}
    shared = caller.scope, caller.problems, caller.draws
    return Frame(function, ChainMap(values), opsets, given, *shared, is_certain=caller.is_certain)


def _subgraph_frame(graph: onnx.GraphProto, arguments: list[Slot], parent: Frame) -> Frame:
    counts = f"passes {len(arguments)} values to a subgraph that takes {len(graph.input)}"
    require(len(arguments) == len(graph.input), counts)
    values: dict[str, Slot | Initializer] = {x.name: a for x, a in zip(graph.input, arguments)}
    return replace(parent, body=graph, values=parent.values.new_child(values), wanted=None)


def _resolve_attributes(
    proto: onnx.NodeProto, outer: schemas.Attributes
) -> dict[str, onnx.AttributeProto]:
    return {
        attribute.name: outer[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        for attribute in proto.attribute
        if not attribute.ref_attr_name or attribute.ref_attr_name in outer
    }


def _defaults(schema: OpSchema | None) -> schemas.Attributes:
    declared = schema.attributes if schema else {}
    return {name: a.default_value for name, a in declared.items() if a.default_value.type}


def _checked(results: list[Slot], names: list[str]) -> list[Slot]:
    for number, name in enumerate(names):
        if name and (number >= len(results) or results[number] is None):
            raise Error(f"is not supported with output {number}")
    return results


def _subject(frame: Frame, proto: onnx.NodeProto) -> str:
    domain = schemas.domain_of(proto.domain)
    op_type = f"{domain}.{proto.op_type}" if domain else proto.op_type
    return f"{frame.owner[0]} is defined by {op_type}, which" if frame.owner else op_type
