"""Models with branches and loops that only a run can decide, each with inputs for several runs."""

import numpy as np
from onnx import TensorProto, helper
from support.onnx_models import constant, graph_of, model_of, node, normal

YES, NO = np.array(True), np.array(False)


def choice(then, otherwise, results="r", outputs="y", condition="c"):
    branches = {"then_branch": then, "else_branch": otherwise}
    graphs = {name: graph_of(nodes, outputs=results) for name, nodes in branches.items()}
    return node("If", condition, outputs, **graphs)


def loop(inputs, nodes, results, outputs, carried="v", number="i"):
    """The body takes the trip's number, `go`, and f32 values of any shape."""
    body = graph_of(nodes, {number: np.int64(0), f"go_{number}": np.True_}, results)
    for name in carried.split():
        body.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return node("Loop", inputs, outputs, body=body)


def merged_decoder():
    """As optimum merges a decoder's first step with its later ones, which have a cache."""

    def attend(keys):
        return [
            node("Transpose", keys, "turned", perm=[1, 0]),
            node("MatMul", "q turned", "scores"),
            node("Softmax", "scores", "p"),
            node("MatMul", f"p {keys}", "r"),
        ]

    projection = [node("MatMul", "x w", "q"), node("Relu", "q", "new")]
    later = [
        *projection,
        node("Concat", "past new", "keys", axis=0),
        node("Shape", "past", "shape"),
        node("Gather", "shape zero", "length"),
        node("Gather", "positions length", "position"),
        *attend("keys"),
        node("Add", "r position", "out"),
        constant("cross", np.zeros((0, 1), np.float32)),
    ]
    first = [*projection, node("Identity", "new", "keys"), *attend("keys")]
    first += [node("Neg", "r", "out"), node("Exp", "x", "cross")]
    stored = {"w": normal(4, 4), "positions": normal(6, 4), "zero": np.int64(0)}
    inputs = {"x": ("tokens", 4), "past": ("cached", 4), "c": np.array([True])}
    nodes = [choice(later, first, "out keys cross", "y present z")]
    runs = [(3, 9, False), (1, 5, True), (2, 0, True)]
    feeds = [{"x": normal(n, 4), "past": normal(m, 4), "c": np.array([c])} for n, m, c in runs]
    return model_of(nodes, inputs, "y present z", stored), feeds


def scan(length="n"):
    steps = [node("MatMul", "h w", "p"), node("Add", "p e", "s"), node("Tanh", "s", "next")]
    body = graph_of([*steps, node("Neg", "next", "row")], {"h": (1, 4), "e": (4,)}, "next row")
    nodes = [node("Scan", "x u", "y z", body=body, num_scan_inputs=1, scan_input_directions=[1])]
    model = model_of(nodes, {"x": (1, 4), "u": (length, 4)}, "y z", {"w": normal(4, 4)})
    lengths = (5, 1) if length == "n" else [length]
    return model, [{"x": normal(1, 4), "u": normal(n, 4)} for n in lengths]


def growing():
    """A loop that appends to a tensor until its sum is large, with a branch inside it."""
    body = [
        node("Mod", "i two", "odd"),
        node("Cast", "odd", "c", to=TensorProto.BOOL),
        choice([node("Concat", "v x", "r", axis=0)], [node("Add", "v one", "r")], outputs="w"),
        node("ReduceSum", "w", "sum", keepdims=0),
        node("Less", "sum bound", "more"),
    ]
    stored = {"two": np.int64(2), "one": np.float32(1), "start": np.float32([1, 2])}
    inputs = {"x": (2,), "n": np.int64(0), "bound": (), "starts": YES}
    nodes = [loop("n starts start", body, "more w sum", "y sums"), node("Neg", "sums", "z")]
    runs = [(9, 20, YES), (3, 99, YES), (0, 99, YES), (4, 99, NO), (-2, 99, YES)]
    feeds = [
        {"x": np.float32([1, 3]), "n": np.array(n), "bound": np.array(b, np.float32), "starts": c}
        for n, b, c in runs
    ]
    return model_of(nodes, inputs, "y z", stored), feeds


def nested_loops():
    """The inner loop makes as many trips as the outer one has, and the two values swap places."""
    inner = loop(
        "i _ a", [node("Add", "v b", "w"), node("Neg", "w", "s")], "go_j w s", "t all", number="j"
    )
    body = [inner, node("ReduceSum", "all", "sum", keepdims=0), node("Identity", "a", "same")]
    nodes = [loop("n _ x x", body, "go_i t same sum", "y z sums", carried="a b")]
    feeds = [{"x": normal(3), "n": np.array(n)} for n in (4, 2)]
    return model_of(nodes, {"x": (3,), "n": np.int64(0)}, "y z sums"), feeds


def on_a_symbol():
    """The window needs 3 elements, and the other branch makes sure that it has them."""
    then = [node("MaxPool", "x", "r", kernel_shape=[3])]
    nodes = [
        node("Size", "x", "size"),
        node("Greater", "size two", "c"),
        choice(then, [node("Identity", "x", "r")], outputs="t"),
        node("Exp", "t"),
    ]
    feeds = [{"x": normal(1, 1, n)} for n in (5, 2)]
    return model_of(nodes, {"x": (1, 1, "n")}, "y", {"two": np.int64(2)}), feeds


def read_back_inside():
    """Each branch has an extent that comes from data, and one also gives it twice."""
    then = [node("Range", "zero k one", "r"), node("Identity", "r", "s")]
    otherwise = [node("Range", "k zero minus", "r"), node("Neg", "r", "s")]
    nodes = [choice(then, otherwise, "r s", "a b"), node("Sub", "a b")]
    stored = {"zero": np.int64(0), "one": np.int64(1), "minus": np.int64(-2)}
    feeds = [{"k": np.array(k), "c": c} for k, c in [(4, YES), (5, NO), (0, NO)]]
    return model_of(nodes, {"k": np.int64(0), "c": YES}, "y a", stored), feeds


CASES = (merged_decoder, scan, growing, nested_loops, on_a_symbol, read_back_inside)
