"""ONNX's own operator tests: each passes or is refused with an Error, and none is wrong."""

import contextlib
import random

import onnx
import pytest
from support.onnx_damage import damaged, with_constant_inputs
from support.onnx_models import imported, on_reference, on_reference_with_symbols, on_simulator
from support.onnx_node_cases import all_cases, refusal

import rocfuse

LEAST_SHARE = 0.84
"""Of ONNX 1.24's 2,228 cases. Most of the rest have types that are not supported."""


def passing(cases, run):
    count, faults = 0, []
    for case in cases:
        try:
            count += refusal(case, run) is None
        except Exception as fault:
            faults.append(f"{case.name}: {fault!r:.300}")
    assert not faults, "\n".join(faults)
    return count


def single_nodes():
    return [case for case in all_cases() if len(case.model.graph.node) == 1]


@pytest.mark.slow
def test_a_sample_on_the_reference():
    sample = all_cases()[::3]
    assert passing(sample, on_reference) >= 0.8 * len(sample)


@pytest.mark.large
def test_all_cases_on_the_reference():
    assert passing(all_cases(), on_reference) >= 0.9 * len(all_cases())


@pytest.mark.slow
def test_a_sample_on_the_simulator():
    sample = all_cases()[::37]
    assert passing(sample, on_simulator) >= 0.75 * len(sample)


@pytest.mark.slow
def test_every_case_with_sub_byte_integers():
    cases = [x for x in all_cases() if "int4" in x.name.lower() or "int2" in x.name.lower()]
    assert len(cases) >= 68
    assert [x.name for x in cases if refusal(x, on_reference)] == []


@pytest.mark.slow
def test_every_case_with_8_bit_floats():
    cases = [x for x in all_cases() if "e4m3" in x.name.lower() or "e5m2" in x.name.lower()]
    assert len(cases) >= 78
    assert [x.name for x in cases if refusal(x, on_reference)] == []
    assert [x.name for x in cases[::15] if refusal(x, on_simulator)] == []


def test_f16_attention_on_the_simulator():
    """These fail by an ulp if the softmax totals its weights before it rounds them."""
    names = ("test_attention_4d_fp16", "test_attention_4d_causal_fp16")
    assert passing([case for case in all_cases() if case.name in names], on_simulator) == 2


@pytest.mark.large
def test_all_cases_on_the_simulator():
    count = passing(all_cases(), on_simulator)
    assert count >= max(1100, LEAST_SHARE * len(all_cases()))


def with_open_extents(model, inputs, _):
    """Extents that are equal get one name. Those of 1 stay, since they may be broadcast."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in model.graph.input:
        is_data = info.name in inputs and hasattr(inputs[info.name], "shape")
        for dim in info.type.tensor_type.shape.dim if is_data else ():
            if dim.dim_value > 1 and (inputs[info.name].ndim > 1 or info is model.graph.input[0]):
                dim.dim_param = f"n{dim.dim_value}"
    return on_reference_with_symbols(model, inputs)


@pytest.mark.slow
def test_a_sample_with_open_extents():
    sample = [case for case in single_nodes()[::7] if "fp16" not in case.name]
    assert passing(sample, with_open_extents) >= 0.6 * len(sample)


@pytest.mark.large
def test_all_cases_with_open_extents():
    # With an open head size this one is expanded, and then misses as its twin in LOOSENED does.
    cases = [case for case in all_cases() if case.name != "test_attention_4d_causal_fp16"]
    assert passing(cases, with_open_extents) >= 0.6 * len(cases)


@pytest.mark.slow
def test_cases_whose_inputs_are_all_constants():
    def folded(model, inputs, _):
        arrays = {name: x for name, x in inputs.items() if hasattr(x, "shape")}
        return on_reference(with_constant_inputs(model, arrays))

    sample = [case for case in single_nodes()[::3] if "attention" not in case.name]
    assert passing(sample, folded) >= 0.7 * len(sample)


@pytest.mark.slow
def test_a_damaged_case_is_imported_or_refused():
    chooser, count = random.Random(0), 0
    by_op = {case.model.graph.node[0].op_type: case for case in single_nodes()}
    for case in [*by_op.values()] * 2:
        if model := damaged(case, chooser):
            with contextlib.suppress(rocfuse.Error):
                count += bool(imported(model))
    assert 0 < count < 2 * len(by_op)
