"""A small ONNX model whose names would do harm if anything took them for more than text."""

from onnx import TensorProto, helper

NAMES = (
    "</script><script>window.broken = 1</script>",
    '<img src=x onerror="window.broken = 1">',
    "[bold red]markup[/] :smile: \x1b[2J\x07\u202e",
    "<!--<script> $data ${x} \\u003c \u2028 名前",
)
INPUT, OUTPUT = "<b>in</b>", "__proto__"


def hostile_model():
    """Two launches: a matmul with its tanh, and a softmax with its negation."""
    nodes = [
        helper.make_node("MatMul", [INPUT, INPUT], ["a"], NAMES[0]),
        helper.make_node("Tanh", ["a"], ["b"], NAMES[1]),
        helper.make_node("Softmax", ["b"], ["c"], NAMES[2]),
        helper.make_node("Neg", ["c"], [OUTPUT], NAMES[3]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [32, 32]) for n in (INPUT, OUTPUT))
    graph = helper.make_graph(nodes, "names", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
