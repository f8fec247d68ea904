"""The passes inside a host's PassManager, on its module and in its context."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rocfuse
from rocfuse import embedding, mlir
from rocfuse.embedding import Fuse, PassManager, ir, parse, to_text
from rocfuse.passes.infra.registry import all_passes

T = "tensor<8xf32>"


def unary(name, result, x, location):
    return f"""%{result}_out = tensor.empty() : {T}
      %{result} = "hip.{name}"(%c, %{x}, %{result}_out) : (!hip.context, {T}, {T}) -> {T}
          loc("host.py":{location}:1)"""


FUNCTION = f"""
func.func @step(%c: !hip.context, %x: {T}) -> {T} {{
  {unary("exp", "a", "x", 1)}
  {unary("neg", "b", "a", 2)}
  %r = "acme.region"() <{{mode = 3 : i32}}> ({{
    {unary("tanh", "inner", "a", 3)}
    "acme.yield"(%inner) : ({T}) -> ()
  }}, {{}}) {{acme.kept}} : () -> {T} loc("host.py":4:1)
  "acme.print"(%b) : ({T}) -> () loc("host.py":5:1)
  {unary("abs", "y", "r", 6)}
  return %y : {T}
}}
"""
SOURCE = f'{FUNCTION} module @nested {{ {FUNCTION} }} "acme.global"() {{sym_name = "g"}} : () -> ()'


@pytest.fixture
def context():
    """As the bindings make one, so with threads."""
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        yield context


def run(op, *passes, anchor="builtin.module"):
    manager = PassManager(anchor, op.context)
    for each in passes:
        manager.add(each)
    manager.run(op.operation)


def named(op, *names):
    return [inner for inner in mlir.ops_within(op.operation) if inner.name in names]


def test_every_pass_is_public():
    assert {kind.__name__ for kind in all_passes().values()} <= set(embedding.__all__)


@pytest.mark.parametrize("kind", all_passes().values(), ids=all_passes())
def test_a_pass_leaves_the_hosts_ops_as_they_are(context, kind):
    def foreign():
        [region, _] = named(module, "acme.region")
        [tanh], [_, nested] = named(region, "hip.tanh"), named(module, "builtin.module")
        ops = named(module, "acme.region", "acme.print", "acme.global")
        places = [(op.name, str(op.location)) for op in (*ops, tanh)]
        return places, str(region.attributes["mode"]), nested.get_asm(use_local_scope=True)

    module = ir.Module.parse(SOURCE)
    run(module, "cse")
    before = foreign()
    run(module, "func.func(canonicalize)", Fuse(), "cse", kind(), "canonicalize,symbol-dce")
    assert foreign() == before
    assert len(named(parse(to_text(module)), "rocfuse.dispatch")) == 2


def test_ops_keep_their_locations_and_a_dispatch_has_its_first_ops(context):
    module = ir.Module.parse(FUNCTION)
    run(module, Fuse())
    ops = named(module, "hip.exp", "hip.neg", "hip.abs", "rocfuse.dispatch")
    assert [op.location.start_line for op in ops] == [1, 2, 6, 1, 6]


def test_a_nested_module_is_fused_when_the_passes_run_on_it(context):
    module = ir.Module.parse(SOURCE)
    [_, nested] = named(module, "builtin.module")
    run(nested, Fuse())
    assert len(named(module, "rocfuse.dispatch")) == len(named(nested, "rocfuse.dispatch")) == 2


def test_a_nested_modules_kernels_are_its_own(context):
    module = ir.Module.parse(SOURCE)
    [_, nested] = named(module, "builtin.module")
    run(module, Fuse())
    run(nested, Fuse())
    before = nested.get_asm(use_local_scope=True)
    run(module, embedding.CompileKernels())
    assert nested.get_asm(use_local_scope=True) == before


def test_attributes_may_be_properties(context):
    def power(exponent):
        return f"""%y{exponent} = "hip.pow"(%c, %x, %out) <{{exponent = {exponent}.0}}>
            : (!hip.context, {T}, {T}) -> {T}"""

    module = ir.Module.parse(f"""func.func @f(%c: !hip.context, %x: {T}) -> ({T}, {T}) {{
      %out = tensor.empty() : {T} {power(2)} {power(3)} return %y2, %y3 : {T}, {T} }}""")
    run(module, embedding.Simplify(), Fuse(planner="none"), embedding.AssignPerfConfig())
    x = np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(rocfuse.compile(module).run([x], device="sim"), [x**2, x**3])


@pytest.mark.parametrize(
    ("other", "functions", "fused"),
    [("other", (), {"step", "other"}), ("main_graph", (), {"main_graph"}), ("b", ["b"], {"b"})],
)
def test_which_functions_are_fused(context, other, functions, fused):
    module = ir.Module.parse(FUNCTION + FUNCTION.replace("@step", f"@{other}"))
    run(module, Fuse(functions=functions))
    parents = (op.parent for op in named(module, "rocfuse.dispatch"))
    assert {parent.attributes["sym_name"].value for parent in parents} == fused


@pytest.mark.parametrize(
    ("source", "each", "complaint"),
    [
        (
            FUNCTION.replace("hip.neg", "hip.not"),
            Fuse(),
            r""""host.py":2:1: 'hip.not' op does not""",
        ),
        (FUNCTION.replace("hip.neg", "hip.rocmlir"), Fuse(), "needs the attribute 'kernel'"),
        (FUNCTION, Fuse(arch="gfx0"), "gfx0"),
        (FUNCTION, Fuse(functions=["stop"]), "no function named 'stop'"),
        (FUNCTION, Fuse(functions="step"), "must be a list of names"),
        (FUNCTION, Fuse(functions=None), "must be a list of names"),
        (FUNCTION, Fuse(functions=[["step"]]), "must be a list of names"),
        (FUNCTION, Fuse(plan="no-such-plan.json"), "no-such-plan.json"),
    ],
    ids=range(8),
)
def test_a_failure_is_a_diagnostic_and_the_context_lives_on(context, source, each, complaint):
    module = ir.Module.parse(source)
    before = str(module)
    with pytest.raises(ir.MLIRError, match=complaint):
        run(module, each, "canonicalize")
    assert str(module) == before
    run(ir.Module.parse(FUNCTION), "convert-arith-to-llvm", Fuse())


def test_the_hosts_handler_is_given_the_diagnostic(context):
    seen = []
    context.emit_error_diagnostics = True
    context.attach_diagnostic_handler(lambda diagnostic: seen.append(diagnostic.message) or True)
    with pytest.raises(ir.MLIRError):
        run(ir.Module.parse(FUNCTION), Fuse(functions=["stop"]))
    assert seen == ["there is no function named 'stop'"]


def test_a_pass_says_what_it_needs_of_its_host(context):
    module = ir.Module.parse(FUNCTION)
    with pytest.raises(ir.MLIRError, match=r"'rocfuse-fuse' runs on a module, not on 'func\.func'"):
        run(module.body.operations[0], Fuse(), anchor="func.func")
    with pytest.raises(ir.MLIRError, match="allow_unregistered_dialects"):
        run(ir.Module.parse("", ir.Context()), Fuse())


def test_text_and_bytecode_carry_everything(context):
    module = parse(SOURCE, context, filename="host.mlir")
    run(module, Fuse())
    custom, generic = (to_text(module, generic=g, locations=True) for g in (False, True))
    assert "hip.exp(" in custom and '"hip.exp"(' in generic
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    for source in (custom, generic, stream.getvalue()):
        assert to_text(parse(source), locations=True) == custom


@pytest.mark.parametrize(
    "call",
    [
        lambda: parse(3),
        lambda: parse("", "context"),
        lambda: parse("", ir.Context()),
        lambda: to_text(""),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(rocfuse.Error):
        call()


def test_threads_share_pass_objects():
    passes = [embedding.Simplify(), Fuse(), embedding.AssignPerfConfig()]

    def fused(extent):
        with ir.Context() as context:
            context.allow_unregistered_dialects = True
            module = ir.Module.parse(FUNCTION.replace("<8x", f"<{extent}x"))
            run(module, *passes)
            return str(module)

    extents = range(1, 2000, 250)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(fused, extents)) == list(map(fused, extents))
