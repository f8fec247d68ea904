"""The syntax of every `hip` and `rocfuse` op."""

from collections.abc import Iterator
from types import MappingProxyType

from rocfuse.dialects import control, dispatch, host, state
from rocfuse.dialects.definition import Attribute, Definition
from rocfuse.dialects.ops import opaque, sources
from rocfuse.dialects.syntax.directives import (
    HEAD,
    INS,
    OUTS,
    BareInputs,
    Dictionary,
    Directive,
    Group,
    Head,
    HeadWithInput,
    LastOperandType,
    Number,
    Region,
    Results,
    Symbol,
)
from rocfuse.dialects.syntax.form import Form, Slot
from rocfuse.dialects.table import CONTEXT_TYPE, TABLE, suggestion

PREFIXES = ("hip.", "rocfuse.")

_CONTEXT = Slot(HEAD, type=CONTEXT_TYPE)
_INDEX = Slot(HEAD, type="index")
_EXTENTS = Slot(HEAD, 0, None, "index")


def _slot(spelling: str, group: str) -> Slot:
    keyword, _, name = spelling.rpartition(":")
    if "*" in name:
        return Slot(keyword or group, int(group == OUTS), None)
    return Slot(keyword or group, int("?" not in name))


def _many(group: str) -> Slot:
    return Slot(group, 0, None)


def _required(names: str) -> dict[str, Attribute]:
    return dict.fromkeys(names.split(), Attribute("i64"))


def _usual(row: opaque.Signature) -> Form:
    """`name(%ctx) ins(...) clause(...) outs(...) {attributes} : types`"""
    inputs = [_slot(name, INS) for name in row.inputs.split()]
    outputs = [_slot(name, OUTS) for name in row.outputs.split()]
    keywords = dict.fromkeys(slot.group for slot in inputs if slot.group != INS)
    clauses = (Group(keyword, optional=True) for keyword in keywords)
    results = Results(row.syntax.separator)
    directives = (Head(), Group(INS), *clauses, Group(OUTS), Dictionary(), results)
    slots = (_CONTEXT, *inputs, *outputs)
    return Form(row.name, slots, directives, row.attributes, row.syntax.segments)


def _signature(row: Definition, known: opaque.Signature | None) -> opaque.Signature:
    plain = len(row.inputs) - len(row.syntax.clauses)
    clauses = (f"{keyword}:{keyword}?" for keyword in row.syntax.clauses)
    outputs = known.outputs if known else "y" if row.name.startswith("hip.") else "y*"
    inputs = " ".join((*row.inputs[:plain], *clauses))
    return opaque.Signature(row.name, inputs, outputs, row.attributes, row.syntax)


def _usual_forms() -> Iterator[Form]:
    rows = {row.name: row for row in opaque.ROWS}
    for name, row in TABLE.items():
        if row.has_context:
            rows[name] = _signature(row, rows.get(name))
    return map(_usual, rows.values())


def _dispatch(name: str, on_memrefs: int | None = None) -> Form:
    directives = (Head(), Symbol("kernel"), Group(INS), Group(OUTS), Dictionary(), Results(":"))
    attributes = {
        "kernel_binary": Attribute("string", ""),
        "grid_size": Attribute("i64", 0),
        "block_size": Attribute("i64", 0),
    }
    slots = (_CONTEXT, _many(INS), Slot(OUTS, 1, None))
    return Form(name, slots, directives, attributes, on_memrefs=on_memrefs)


def _memory(name: str, operands: Slot, **attributes: Attribute) -> Form:
    directives = (Head(), Dictionary(), Results(":", one=True))
    return Form(f"hip.{name}", (_CONTEXT, operands), directives, attributes)


def _clauses(*keywords: str) -> tuple[Directive, ...]:
    """What `loop` and `if` have between their head and their functions."""
    groups = (Group(keyword, optional=True) for keyword in keywords)
    return (*groups, Results("->", parenthesised=True))


# fmt: off
_SPECIAL = (
    Form("hip.constant", (), (Dictionary(), Results(":", one=True)),
         _required("value location offset size memory_address serialization_order"
                   " symbol_name_hint source_name")),
    Form("rocfuse.empty", (), (Dictionary(), Results(":", one=True))),
    *(
        Form(row.name, (), (Dictionary(), Results(":", one=True)), row.attributes)
        for row in sources.ROWS
    ),
    _dispatch(dispatch.HIP_EP_DISPATCH, on_memrefs=1),
    _dispatch(dispatch.DISPATCH),
    *(
        Form(name, (_CONTEXT, Slot(INS)), (Head(typed=True), Dictionary(), Results("->", one=True)))
        for name in ("hip.readback_dim", "hip.readback_scalar")
    ),
    Form(host.READ_BACK, (Slot(INS),), (BareInputs(), Dictionary()), host.READ_BACK_ATTRIBUTES),
    Form(state.STORED, (_many(INS),), (Group(INS), Dictionary(), Results(":", one=True))),
    Form(control.IF, (_many("then_ins"), _many("else_ins")),
         (Symbol("then_body"), Group("then_ins", optional=True), Symbol("else_body", "else"),
          Group("else_ins", optional=True), Dictionary(), Results(":")),
         control.ATTRIBUTES[control.IF], segments=True),
    Form(control.LOOP, (_many(INS),), (Symbol("body"), Group(INS), Dictionary(), Results(":")),
         control.ATTRIBUTES[control.LOOP]),
    Form(host.BUFFER, (_many("above"),),
         (Group("above", optional=True), Dictionary(), Results(":", one=True))),
    Form(host.STAGE, (), (Region(), Dictionary())),
    Form(host.SELECT, (_many("results"),), (Group("results"), Region(), Dictionary())),
    Form(host.VARIANT, (), (Region(), Dictionary())),
    Form(host.LAUNCH, tuple(map(_many, host.LAUNCH_GROUPS)),
         (Symbol("kernel"), *(Group(x, optional=True) for x in host.LAUNCH_GROUPS), Dictionary()),
         segments=True),
    Form("hip.loop",
         (_CONTEXT, _INDEX, Slot(HEAD, 0, 1, "i1"), _many("iter_args"), _many("captures")),
         (Head(), *_clauses("iter_args", "captures"), Symbol("body_func", "body"), Dictionary()),
         _required("num_loop_carried cond_is_passthrough"), segments=True),
    Form("hip.if",
         (_CONTEXT, Slot(HEAD, type="i1"), _many(OUTS), _many("captures")),
         (Head(), *_clauses(OUTS, "captures"), Symbol("then_func", "then"),
          Symbol("else_func", "else"), Dictionary()),
         _required("num_outputs"), segments=True),
    Form("hip.hipdnn_graph",
         (_CONTEXT, _many(INS), _many(OUTS)),
         (Head(), Number("graph_id"), Group(INS), Group(OUTS), Dictionary(), Results(":")),
         _required("input_uids output_uids"), segments=True),
    Form("hip.hipdnn_graph_outline", (_many(INS),),
         (Group(INS), Results("->"), Region(), Dictionary())),
    Form("hip.yield", (_many(INS),), (BareInputs(), Dictionary())),
    Form("hip.miopen.graph", (), (Region(), Dictionary())),
    Form("hip.hipblaslt.graph", (), (Region(), Dictionary())),
    _memory("alloc", _EXTENTS),
    _memory("alloc_output", _EXTENTS, out_idx=Attribute("i64")),
    _memory("get_pool", _INDEX, domain_id=Attribute("i64", 0)),
    _memory("get_host_scratch", _INDEX),
    _memory("get_constant", Slot(HEAD, type="i64")),
    Form("hip.free", (_CONTEXT, Slot(INS)), (HeadWithInput(), Dictionary(), LastOperandType())),
)
# fmt: on

FORMS = MappingProxyType({form.name: form for form in (*_usual_forms(), *_SPECIAL)})


def unknown_op(name: str) -> str:
    """The complaint about a name that has no form."""
    return f"unknown op '{name}'{suggestion(name, FORMS)}"
