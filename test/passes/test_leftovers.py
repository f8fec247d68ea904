"""Work that a pass cannot do is named in a warning, and work that it does is not."""

import warnings

import pytest

from rocfuse import mlir
from rocfuse.dialects.syntax.reader import parse
from rocfuse.tools import opt_flags

T = "tensor<8x8xf32>"
EXP = f"hip.exp(%c) ins(%x : {T}) outs(%x : {T}) : {T}"
SOFTMAX = f"hip.miopen.softmax(%c) ins(%x : {T}) outs(%x : {T}) -> {T}"
LINALG = f"linalg.matmul ins(%x, %x : {T}, {T}) outs(%x : {T}) -> {T}"
STABLEHLO = f'"stablehlo.tanh"(%x) : ({T}) -> {T}'
TOSA = f"tosa.tanh %x : ({T}) -> {T}"
CUSTOM = 'tosa.custom %x {operator_name = "a", domain_name = "b", implementation_attrs = ""}'
KERNEL = f"""func.func @idle(%x: {T}) -> {T} attributes {{rock.kernel}} {{
  %c = ub.poison : !hip.context
  %y = {EXP}
  return %y : {T}
}}"""


def function(*ops, name="main_graph", context="%c: !hip.context, "):
    lines = "".join(f"%{n} = {op}\n" for n, op in enumerate(ops))
    results, types = ", ".join(f"%{n}" for n in range(len(ops))), ", ".join([T] * len(ops))
    return (
        f"func.func @{name}({context}%x: {T}) -> ({types}) {{\n{lines}return {results} : {types}}}"
    )


def said(text, flags):
    module = parse(text, "m.mlir", mlir.new_context())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for stage in opt_flags.parse(flags.split())[1]:
            stage.run(module)
    return "\n".join(str(warning.message) for warning in caught)


def test_the_warning_gives_each_kind_with_its_first_place():
    assert said(function(LINALG, EXP, STABLEHLO, LINALG), "--fuse") == (
        "pass 'fuse' leaves work undone:\n"
        "  m.mlir:2:6: 'linalg.matmul' op is not supported (and 1 more)\n"
        "  m.mlir:4:6: 'stablehlo.tanh' op is not supported"
    )


OPEN = """func.func @main_graph(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = "acme.unique"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}"""
TWO_CONFIGS = KERNEL.replace("rock.kernel", 'rock.kernel, perf_config = "elem:v1:256,1,4,1,0"')
TWO_CONFIGS = TWO_CONFIGS.replace(f") : {T}", f') {{perf_config = "elem:v1:512,1,4,1,0"}} : {T}')


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (function(LINALG), "--compile-kernels", "'linalg.matmul' op is not supported"),
        (function(STABLEHLO), "--convert-to-rocdl", "'stablehlo.tanh' op is not supported"),
        (function(TOSA), "--assign-perf-config", "'tosa.tanh' op needs --fuse or --convert-tosa"),
        (function(TOSA, context=""), "--narrow", "'tosa.tanh' op needs --fuse or --convert-tosa"),
        (function(f"{CUSTOM} : ({T}) -> {T}"), "--convert-tosa", "'tosa.custom' op is not"),
        (function(f"{CUSTOM} : ({T}) -> {T}"), "--fuse", "'tosa.custom' op is not supported"),
        (function(SOFTMAX), "--hip-fuse-rocmlir", "is not one that hip-ep fuses"),
        (function(EXP, name="f"), "--compile-kernels", "'hip.exp' op is in 'f', not in 'main_gr"),
        (function(EXP, name="f"), "--simplify=functions=main_graph", "no function 'main_graph'"),
        (function(EXP), "--assign-layouts", "'hip.exp' op is in no kernel; run --fuse first"),
        (f"module {{ module {{ {function(EXP)} }} }}", "--fuse", "'builtin.module' op is nested"),
        (OPEN, "--name-extents", "'acme.unique' op is not supported"),
        (KERNEL + function(EXP), "--compile-kernels", "nothing dispatches kernel 'idle'"),
        (TWO_CONFIGS, "--assign-perf-config", "has a perf_config, but its kernel has another"),
        (function(EXP), "--arch gfx942 --simplify", "--arch has no effect"),
        (function(EXP), "--arch gfx942 --fuse=arch=gfx950", "--arch has no effect"),
        (function(EXP), "--emit-bytecode --mlir-elide-elementsattrs-if-larger=1", "on bytecode"),
    ],
    ids=lambda value: value if value.startswith("--") else "",
)
def test_what_does_not_happen_is_said(text, flags, message):
    assert message in said(text, flags)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (
            function(EXP, SOFTMAX, TOSA),
            "--arch gfx942 --fuse --assign-layouts --assign-perf-config",
        ),
        (function(EXP, SOFTMAX), "--hip-fuse-rocmlir --hip-fuse-rocmlir"),
    ],
    ids=["fuse", "hip-ep"],
)
def test_nothing_is_said_of_work_that_is_done(text, flags):
    assert said(text, flags) == ""
