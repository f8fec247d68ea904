"""Running ONNX's own operator tests."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from support.onnx_models import on_onnxruntime

import rocfuse
from rocfuse.frontends.onnx.importer import InputsMustBeConstant

LOOSENED = ("test_attention_4d_causal_fp16_expanded",)
"""Its expected values come from a softmax summed in f16, and ask for agreement to 1e-3. The
reference, which takes it op by op, differs by 1.2e-3. The compiled kernel meets the tolerance."""

READ_AS_ONNXRUNTIME = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
"""Its expected values count what hangs over the edge as padding, though it has no pads. PyTorch
and onnxruntime do not, so onnxruntime's results are expected instead."""

NOISY = ("test_dft_inverse", "test_dft_inverse_opset19")
"""Where the true result is 0, their expected values hold the 2e-7 that an FFT in f32 left there."""

RANDOM = "test_bernoulli"
"""These expect NumPy's draws, so only the type and the two possible values can be checked."""


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def _run_binding_constants(run, model, inputs):
    """An input that the importer needs when compiling, such as axes, becomes an initializer."""
    shapes = {name: x.shape for name, x in inputs.items() if hasattr(x, "shape")}
    while True:
        try:
            return run(model, inputs, {name: shapes[name] for name in inputs if name in shapes})
        except InputsMustBeConstant as error:
            model = onnx.ModelProto.FromString(model.SerializeToString())
            for name in error.names:
                bound = numpy_helper.from_array(np.asarray(inputs.pop(name)), name)
                model.graph.initializer.append(bound)


def _check(actual, expected, case):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if case.name.startswith(RANDOM):
        assert np.isin(actual, (0, 1)).all()
        return
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    # ONNX's own runner allows bf16 this much.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    rtol = 2**-9 if case.name in LOOSENED else rtol
    atol = 1e-6 if case.name in NOISY else case.atol
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)


def refusal(case, run):
    """None if the case passes, or the Error that refuses it. A wrong result fails an assertion."""
    for given, expected in case.data_sets:
        inputs = {info.name: _array(x) for info, x in zip(case.model.graph.input, given)}
        try:
            outputs = _run_binding_constants(run, case.model, inputs)
        except rocfuse.Error as error:
            return error
        if case.name in READ_AS_ONNXRUNTIME:
            expected = on_onnxruntime(case.model, inputs)
        assert len(outputs) == len(expected)
        for actual, wanted in zip(outputs, expected):
            _check(actual, np.asarray(_array(wanted)), case)
    return None
