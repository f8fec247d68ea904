"""Files as people have them, the places of ops and errors, and the limits."""

import io
import random
import re
import threading

import pytest

from rocfuse import Error, mlir
from rocfuse.dialects.syntax import limits, trial
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.dialects.syntax.printer import print_module
from rocfuse.dialects.syntax.reader import parse
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.limits import MOST_AXES

pytestmark = pytest.mark.sweep

CONTEXT = mlir.new_context()
T = "tensor<6xf32>"
CLEAN = f"""\
func.func @f(%c: !hip.context, %x: {T}) -> {T} {{
  %e = tensor.empty() : {T}
  %y = hip.max(%c) ins(%x, %x : {T}, {T}) outs(%e : {T}) {{k = 1}} : {T}
  return %y : {T}
}}
"""


def read(source):
    return parse(source, "my file.mlir", CONTEXT)


def failure(source):
    with pytest.raises(Error) as raised:
        read(source)
    return raised.value


def place_of(text, fragment):
    before = text[: text.index(fragment)]
    column = len(before.rpartition("\n")[2].encode()) + 1
    return f"my file.mlir:{before.count(chr(10)) + 1}:{column}"


def bytecode(source):
    stream = io.BytesIO()
    read(source).operation.write_bytecode(stream)
    return stream.getvalue()


VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": "\ufeff" + CLEAN,
    "bom in bytes": CLEAN.encode("utf-8-sig"),
    "tabs": CLEAN.replace(" ", "\t"),
    "one line": CLEAN.replace("\n", " "),
    "a token to a line": re.sub(r"([(),:{}])", r"\n\1\n", CLEAN),
    "no spaces": re.sub(r" ?([(),:{}]) ?", r"\1", CLEAN),
    "comments": re.sub(r"([(),:{}])", r'\1 // %z = hip.add(%c) "( } , Привет 日本\n', CLEAN),
    "type alias": f"!t = {T}\n" + CLEAN.replace(T, "!t"),
    "attribute alias": "#one = 1\n" + CLEAN.replace("= 1", "= #one"),
    "quoted names": CLEAN.replace("@f", '@"f"').replace("{k", '{"k"'),
    "odd value names": CLEAN.replace("%x", "%hip.add").replace("%e", "%a-hip.mul$"),
    "locations": CLEAN.replace("\n  ret", " loc(#l)\n  ret") + '#l = loc("hip.max"("a":1:2))',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_reads_like_the_clean_file(variant):
    assert print_module(read(VARIANTS[variant])) == print_module(read(CLEAN))


def test_strings_are_not_syntax():
    value = r'"hip.add(%c) // \22 } ) \\ \C3\A9 \FF"'
    assert f"{{k = {value}}} : {T}" in print_module(read(CLEAN.replace("= 1", f"= {value}")))


def test_resources_survive():
    source = """
        %w = hip.constant {value = dense_resource<hip.w> : tensor<2xi8>} : tensor<2xi8>
        hip.miopen.graph {}
        {-# dialect_resources: {builtin: {hip.w: "0x010000000709"}} #-}
    """
    text = print_module(parse(source, "a", mlir.new_context()))
    assert 'hip.w: "0x010000000709"' in text
    assert print_module(parse(text, "b", mlir.new_context())) == text


@pytest.mark.parametrize("alignment", ["01000000", "10000000"])
def test_resources_survive_bytecode(alignment):
    source = f"""
        %w = hip.constant {{value = dense_resource<w> : tensor<2xi8>}} : tensor<2xi8>
        {{-# dialect_resources: {{builtin: {{w: "0x{alignment}0709"}}}} #-}}
    """
    assert f'"0x{alignment}0709"' in print_module(read(bytecode(source)))


def test_long_constants_and_binaries_survive():
    digits = random.Random(0).randbytes(1 << 20).hex().upper()
    binary = r"\7F\00a\22\FF\\" * (1 << 17)
    tensor = f"tensor<{1 << 20}xi8>"
    constant = f'hip.constant {{value = dense<"0x{digits}"> : {tensor}}} : {tensor}'
    source = CLEAN.replace("  return", f"%w = {constant}\n  return").replace("= 1", f'= "{binary}"')
    text = print_module(read(source))
    assert constant in text
    assert f'{{k = "{binary}"}}' in text


@pytest.mark.parametrize("variant", ["crlf", "tabs", "one line", "a token to a line", "comments"])
def test_ops_are_where_the_user_wrote_them(variant):
    text = VARIANTS[variant]
    module = read(text)
    places = [mlir.place(op.location) for op in mlir.ops_within(module.operation)]
    names = ("func.func", "tensor.empty", "hip.max", "return")
    assert places == ["my file.mlir:0:0", *(place_of(text, name) for name in names)]
    argument = mlir.body_of(module.body.operations[0]).arguments[1]
    assert mlir.place(argument.location) == place_of(text, "%x")


def test_a_written_location_is_kept():
    module = read(VARIANTS["locations"])
    op = mlir.body_of(module.body.operations[0]).operations[1]
    assert str(op.location) == 'loc("hip.max"("a":1:2))'


@pytest.mark.parametrize(
    ("location", "where"),
    [('"model.py":7:9', "model.py:7:9"), ("unknown", None), ('"node"', None), ("#name", None)],
)
def test_an_error_always_has_a_line(location, where):
    text = '#name = loc("n")\n' + CLEAN.replace("\n  return", f" loc({location})\n  return")
    text = text.replace("hip.max", "hip.and").replace(" {k = 1}", "")
    assert failure(text).where == (where or place_of(text, "hip.and"))


@pytest.mark.parametrize("variant", ["crlf", "one line"])
@pytest.mark.parametrize(
    ("old", "new", "at", "message"),
    [
        ("hip.max", "hip.maxx %c", "hip.maxx", "unknown op 'hip.maxx'; did you mean 'hip.max'?"),
        ("hip.max", "hip.add", f": {T}\0", "expected '->' before the result type, not ':'"),
        ("1} :", "1} ->", "-> " + T + "\0", "expected ':' before the result type, not '->'"),
        ("ins(", "inz(", "inz", "expected 'ins(...)'"),
        ("hip.max(%c)", "hip.max", "ins", "expected '(' and the context"),
        ("%x, %x :", "%x, %x", f"{T}, ", "expected ':' and the operands' types"),
        ("%x, %x :", "%x :", f": {T}, ", "expected 1 type, one for each operand, but found 2"),
        ("hip.max", "hip.exp", "hip.exp", "'hip.exp' op takes 1 input, but has 2"),
        ("%x, %x", "%x, %xx", "%xx", "undeclared SSA value"),
        ("%x, %x", "%x, %u", "%u", "undeclared SSA value"),
        ("hip.max(%c)", "hip.max(%e)", "%e) ins", "expects different type"),
        (f"outs(%e : {T}", "outs(%e : tensor<7xf32>", "%e : t", "expects different type"),
        (f"outs(%e : {T}", "outs(%e : tensor<6x#>", "#>", "invalid attribute name"),
        ("k = 1", "k = 1, k = 2", "k = 2", "duplicate key"),
        ("k = 1", "k = [1", "[1", "this '[' is never closed"),
        ("return %y", "return %z", "%z", "undeclared SSA value"),
        ("return", "retorn", "retorn", "custom op 'retorn' is unknown"),
    ],
)
def test_errors_point_at_the_cause(variant, old, new, at, message):
    text = VARIANTS[variant].replace(old, new)
    # \0 in `at` stands for the end of the hip op.
    marked = re.sub(r"\s+return", lambda match: "\0" + match[0], text)
    error = failure(text)
    assert message in error.message
    assert error.where == place_of(marked if "\0" in at else text, at)


@pytest.mark.parametrize("before", ["ins(", "%x, %x", "tensor.empty", "func.func"])
@pytest.mark.parametrize("stray", ["\u00a0", "\u200b", "\u201c", "\x1b"])
def test_a_character_that_cannot_be_seen_is_named(stray, before):
    text = CLEAN.replace(before, stray + before)
    error = failure(text)
    assert error.message.startswith(f"unexpected character U+{ord(stray):04X}")
    assert error.where == place_of(text, stray)


def test_columns_count_bytes_as_mlir_does():
    text = CLEAN.replace("k = 1", 'k = "日本", k = 2')
    assert failure(text).where == place_of(text, "k = 2")


@pytest.mark.parametrize(
    ("source", "where"),
    [
        (b'// caf\xe9\n#a = "caf\xe9"\n', "2:10"),
        (CLEAN.encode("utf-16"), "1:1"),
        ('"a.\ud800"', "1:4"),
        (r'"a\FF.b"() : () -> ()', "1:1"),
        (r'func.func private @"\FF"()', "1:20"),
        (r'"a.b"() : () -> () loc("\FF":1:2)', "1:24"),
        (r'%0 = hip.constant {location = "\FF", offset = 0, size = 1} : tensor<i8>', "1:6"),
    ],
)
def test_invalid_utf8_is_an_error(source, where):
    error = failure(source)
    assert "UTF-8" in error.message
    assert error.where == f"my file.mlir:{where}"


@pytest.mark.parametrize(
    ("line", "where"),
    [
        ('%w = hip.constant {value = dense<[1, "x"]> : tensor<2xi8>} : tensor<2xi8>', "4:1"),
        (f"%w = tensor.collapse_shape %x [[-1]] : {T} into {T}", "6:1"),  # when it is verified
    ],
)
def test_a_mistake_that_mlir_asserts_on_is_an_error(line, where):
    error = failure(CLEAN.replace("  return", f"{line}\n  return"))
    assert "MLIR aborts (Assertion" in error.message
    assert error.where == f"my file.mlir:{where}"


def chain(length, body):
    aliases = "".join(f"#a{n + 1} = {body.replace('#a', f'#a{n}')}\n" for n in range(length))
    return f'#a0 = loc("x")\n{aliases}"a.b"() {{a = #a{length}}} : () -> ()'


EXCESSIVE = {
    "arrays": '"a.b"() {a = ' + "[" * 20_000 + "]" * 20_000 + "} : () -> ()",
    "regions": "hip.miopen.graph {" * 20_000,
    "types": "!t = " + "tuple<" * 20_000,
    "arrows": "!t = " + "tuple<() -> (), " * 20_000,
    "comparisons": "#a = " + "[affine_set<(d) : (d >= 0)>, " * 20_000,
    "signs": "#m = affine_map<(d) -> (" + "- " * 50_000 + "d)>",
    "quotients": "#m = affine_map<(d) -> (d" + " floordiv 3 mod 7" * 20_000 + ")>",
    "aliases": chain(20_000, "[#a]"),
    "location aliases": chain(2_000, 'loc("n"(#a))'),
    "doubling aliases": chain(60, "[#a, #a]"),
    "doubling a long alias": chain(22, "[#a, #a]").replace('loc("x")', f'"{"x" * 10_000}"'),
    "digits": "#a = " + "9" * 300_000,
    "hex digits": "#a = 0x" + "f" * 300_000,
    "axes": "!t = tensor<" + "?x" * 100_000 + "f32>",
    "bytes": f"!t = tensor<{2**46 + 1}xf32>",
    "bytes of nothing": f"!t = tensor<0x{2**62}x4xi1>",
}


@pytest.mark.parametrize("kind", EXCESSIVE)
def test_excess_is_refused(kind):
    assert "the limit of" in failure(EXCESSIVE[kind]).message


def test_nesting_up_to_the_limit_is_read():
    levels = limits.MOST_NESTING - 1  # printing adds a module
    text = print_module(read("hip.miopen.graph {" * levels + "}" * levels))
    assert print_module(read(text)).count("hip.miopen.graph {") == levels


@pytest.mark.parametrize("axes", [MOST_AXES, MOST_AXES + 1])
@pytest.mark.parametrize("form", ["tensor<{}f32>", "memref< {} i8, 1>", "vector<{}i1>"])
def test_rank_is_limited_in_text_and_in_bytecode(form, axes):
    text = f"!t = {form.format('1x' * axes)}\nfunc.func private @f(!t)"
    stream = io.BytesIO()
    mlir.ir.Module.parse(text, CONTEXT).operation.write_bytecode(stream)
    for source in (text, stream.getvalue()):
        if axes == MOST_AXES:
            assert "1x" * axes in print_module(read(source))
        else:
            assert "33 axes, more than the limit of 32" in failure(source).message
    assert axes == MOST_AXES or failure(text).where == place_of(text, "1x")


def test_a_pass_cannot_build_a_type_that_is_too_large_either():
    with CONTEXT, pytest.raises(Error, match="too large for the limit of 256 TiB"):
        mlir.tensor_type(TensorType((2**64, 3), DType.F32))


def test_the_parser_s_time_and_memory_are_rationed(monkeypatch):
    assert "out of memory" in failure('"a.b"(%r#400000000) : (i1) -> ()').message
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # only a fork sees the next line
    monkeypatch.setattr(trial, "SECONDS", 1)
    with CONTEXT, mlir.ir.Location.unknown():
        module, doubled = mlir.ir.Module.create(), mlir.ir.UnitAttr.get()
        for _ in range(60):
            doubled = mlir.ir.ArrayAttr.get([doubled, doubled])
        module.operation.attributes["a.b"] = doubled
    module.operation.write_bytecode(stream := io.BytesIO())
    assert "the limit of time" in failure(stream.getvalue()).message


def test_bytecode_that_is_cut_short_is_an_error():
    assert "cannot read the bytecode" in failure(bytecode(CLEAN)[:-9]).message


def test_stored_generic_text_has_the_same_limits():
    with pytest.raises(Error, match="nesting is deeper"):
        parse_generic(EXCESSIVE["arrays"], CONTEXT)
