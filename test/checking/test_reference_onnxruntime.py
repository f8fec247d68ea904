"""The reference against onnxruntime, on the cases that the kernels are tested with."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support.graphs import main_graph

from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.checking.selftest.op_cases import cases_of, module_of
from rocfuse.dialects.table import TABLE

POOLS = ("AveragePool", "MaxPool", "LpPool")
GEOMETRY = ("kernel_shape", "strides", "pads", "dilations")


def plain(onnx_name, *kept, domain=""):
    """The ONNX op has the same inputs, and these attributes of the same names."""
    return lambda inputs, given: (onnx_name, inputs, {k: given[k] for k in kept}, domain)


def pool(inputs, given):
    extra = (["count_include_pad"], [], ["p"])[given["pool_mode"]]
    return plain(POOLS[given["pool_mode"]], *GEOMETRY, "ceil_mode", *extra)(inputs, given)


def global_pool(inputs, given):
    if given["mode"] == 2:  # onnxruntime has no GlobalLpPool at this opset.
        return "LpPool", inputs, {"kernel_shape": inputs[0].shape[2:], "p": given["p"]}, ""
    return f"Global{POOLS[given['mode']]}", inputs, {}, ""


def matmul(inputs, given):
    flipped = [x.mT if given[flag] else x for x, flag in zip(inputs, ("transA", "transB"))]
    if given["rocfuse.scale"] != 1:
        return "FusedMatMul", flipped, {"alpha": given["rocfuse.scale"]}, "com.microsoft"
    return "MatMul", flipped, {}, ""


def lrn(inputs, given):
    # onnxruntime takes only images, and windows of odd size.
    if given["size"] % 2 and inputs[0].ndim == 4:
        return plain("LRN", "size", "alpha", "beta", "bias")(inputs, given)
    return None


def group_norm(inputs, given):
    x = np.moveaxis(inputs[0], -1, 1) if given["channels_last"] else inputs[0]
    attributes = {"num_groups": given["groups"], "epsilon": given["epsilon"]}
    return "GroupNormalization", [x, *inputs[1:]], attributes, ""


def finish_group_norm(y, given):
    y = np.moveaxis(y, 1, -1) if given["channels_last"] else y
    return y / (1 + np.exp(-y)) if given["activation"] else y


def skip_rms_norm(inputs, given):
    translate = plain("SkipSimplifiedLayerNormalization", "epsilon", domain="com.microsoft")
    return translate(inputs, given)


def layer_norm(inputs, given):
    x, *parameters = inputs
    whole = [np.broadcast_to(p, x.shape[given["axis"] :]) for p in parameters]
    return plain("LayerNormalization", "axis", "epsilon")([x, *whole], given)


def pad(inputs, given):
    # onnxruntime mirrors only once.
    if given["mode"] == "reflect" and max(inputs[1]) >= inputs[0].shape[-1]:
        return None
    return plain("Pad", "mode")(inputs, given)


# fmt: off
TRANSLATIONS = {
    "hip.conv": plain("Conv", *GEOMETRY, "group"),
    "hip.conv_transpose": plain("ConvTranspose", *GEOMETRY, "output_padding", "group"),
    "hip.gemm": plain("Gemm", "alpha", "beta", "transA", "transB"),
    "hip.matmul": matmul,
    "hip.pool": pool,
    "hip.global_pool": global_pool,
    "hip.lrn": lrn,
    "hip.batch_norm": plain("BatchNormalization", "epsilon"),
    "hip.instance_norm": plain("InstanceNormalization", "epsilon"),
    "hip.group_norm": group_norm,
    "hip.layer_norm": layer_norm,
    "hip.rms_norm": plain("RMSNormalization", "axis", "epsilon"),
    "hip.skip_rms_norm": skip_rms_norm,
    "hip.miopen.softmax": plain("Softmax"),
    "rocfuse.softmax": plain("Softmax", "axis"),
    **{f"hip.reduce_{fold.lower()}": plain(f"Reduce{fold}", "keepdims", "noop_with_empty_axes")
       for fold in ("Sum", "Prod", "Max", "Min", "Mean", "L2")},
    "rocfuse.argmax": plain("ArgMax", "axis", "keepdims", "select_last_index"),
    "rocfuse.argmin": plain("ArgMin", "axis", "keepdims", "select_last_index"),
    "hip.gather": plain("Gather", "axis"),
    "hip.gather_elements": plain("GatherElements", "axis"),
    "hip.gather_nd": plain("GatherND", "batch_dims"),
    "hip.slice": plain("Slice"),
    "hip.pad": pad,
    "hip.tile": plain("Tile"),
    "hip.expand": plain("Expand"),
    "hip.transpose": plain("Transpose", "perm"),
    "hip.gelu": plain("Gelu", "approximate"),
    "hip.bias_gelu": plain("BiasGelu", domain="com.microsoft"),
    "hip.fast_gelu": plain("FastGelu", domain="com.microsoft"),
    "hip.leaky_relu": plain("LeakyRelu", "alpha"),
    "hip.prelu": plain("PRelu"),
    "hip.softplus": plain("Softplus"),
    "hip.sigmoid": plain("Sigmoid"),
    "hip.erf": plain("Erf"),
}
# fmt: on


def run_onnxruntime(op, inputs, attributes, domain, result_types):
    arrays = [np.array(x, np.int64) if isinstance(x, list) else x for x in inputs]
    names = ["" if x is None else f"x{n}" for n, x in enumerate(arrays)]
    feeds = {name: np.array(x, order="C") for name, x in zip(names, arrays) if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(f"y{n}", t, None) for n, t in enumerate(result_types)]
    node = helper.make_node(op, names, [y.name for y in outputs], domain=domain, **attributes)
    model = helper.make_model(
        helper.make_graph([node], "case", declared, outputs),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def tame(case):
    """Take out what ONNX leaves undefined: special values, and indices out of range."""
    first, *others = case.inputs
    if "gather" in case.op:
        extent = min(first.shape)
        others = [others[0].astype(np.int64) % (2 * extent) - extent]
    case.inputs = tuple(
        np.array(np.clip(np.nan_to_num(x), -40, 40)) if getattr(x, "dtype", 0) == np.float32 else x
        for x in (first, *others)
    )


@pytest.mark.parametrize("name", TRANSLATIONS)
def test_the_reference_agrees_with_onnxruntime(name):
    compared = 0
    for case in cases_of(name):
        if case.inputs[0].dtype != np.float32 or case.inputs[0].size == 0:
            continue
        tame(case)
        defaults = {key: attribute.default for key, attribute in TABLE[name].attributes.items()}
        given = defaults | case.attributes
        if (translated := TRANSLATIONS[name](list(case.inputs), given)) is None:
            continue
        module, arrays, _ = module_of([case])
        ours = evaluate(main_graph(module), arrays)[: 3 if name == "hip.layer_norm" else 1]
        types = [TensorProto.INT64 if "arg" in name else TensorProto.FLOAT] * len(ours)
        theirs = run_onnxruntime(*translated, types)
        if name == "hip.group_norm":
            theirs = [finish_group_norm(theirs[0], given)]
        for mine, other in zip(ours, theirs):
            assert mine.shape == other.shape, case
            np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-4, err_msg=str(case))
        compared += 1
    assert compared
