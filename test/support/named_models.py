"""Small ONNX models whose names matter. Some would do harm if taken for more than text."""

from onnx import TensorProto, helper
from support.onnx_models import model_of, normal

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


def chain(*names):
    """One launch for each name, as each is a product with a weight of its own."""
    values = ["x", *(f"v{n}" for n in range(len(names)))]
    nodes = [
        helper.make_node("MatMul", [values[n], f"w{n}"], [values[n + 1]], name)
        for n, name in enumerate(names)
    ]
    weights = {f"w{n}": normal(8, 8) + n for n in range(len(names))}
    return model_of(nodes, {"x": (8, 8)}, values[-1], weights)
