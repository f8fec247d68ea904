"""Weights of a few bits, against onnxruntime.

The large test reads minilm.onnx from the folder that ROCFUSE_TEST_MODELS names, and needs onnx-ir.
"""

import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.onnx_models import (
    assert_matches_onnxruntime,
    model_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    on_simulator,
)
from support.packed_weights import assert_close, microsoft, projection, weight_bytes

import rocfuse
from rocfuse.types.datatypes import TensorType


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block", [16, 32, 256])
@pytest.mark.parametrize("extras", ["", "packed bias"])
def test_a_product_with_a_ragged_block(bits, block, extras):
    product, weights = projection(7, 300, bits, block, extras)
    assert_matches_onnxruntime([product], {"x": normal(2, 3, 300)}, initializers=weights)


@pytest.mark.parametrize("extras", ["float", "float groups"])
def test_float_zero_points_and_groups(extras):
    product, weights = projection(7, 96, extras=extras)
    assert_matches_onnxruntime([product], {"x": normal(3, 96)}, initializers=weights)


def test_groups_pick_packed_zero_points():
    """onnxruntime's CPU kernel ignores these, so it is given them as floats."""
    (product, weights), inputs = projection(7, 128, extras="packed groups"), {"x": normal(3, 128)}
    zeros = np.stack([weights["y2"] & 15, weights["y2"] >> 4], -1).reshape(7, 4).astype(np.float32)
    ours, theirs = (model_of([product], inputs, "y", weights | x) for x in ({}, {"y2": zeros}))
    assert_close(*on_reference(ours, inputs), *on_onnxruntime(theirs, inputs), 1e-6)


def test_an_omitted_projection_gives_its_bias():
    product, weights = projection(7, 96, extras="bias")
    weights["y0"] = weights["y0"][:0]
    assert_matches_onnxruntime([product], {"x": normal(3, 96)}, initializers=weights)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"y0": random_bytes(7, 3, 8)}, "needs packed weights of 7x3x16, but has 7x3x8"),
        ({"y1": normal(3, 7)}, "needs scales of 7x3, but has 3x7"),
        ({"y1": normal(7, 3).astype(np.float16)}, "needs scales of f32, not f16"),
        ({"y2": random_bytes(7, 3)}, "needs zero points of 7x2, but has 7x3"),
        ({"y4": normal(6)}, "needs a bias of tensor<7xf32>"),
        ({"block_size": 24}, "block_size 24, which is not a power of two"),
        ({"bits": 3}, "has 3 bits"),
        ({"K": 95}, "has K = 95, but its input is 3x96"),
    ],
)
def test_inconsistent_weights_name_their_node(change, complaint):
    product, weights = projection(7, 96, extras="packed bias")
    product.name = "up_proj"
    for attribute in product.attribute:
        attribute.i = change.get(attribute.name, attribute.i)
    weights = {name: change.get(name, x) for name, x in weights.items()}
    with pytest.raises(rocfuse.Error, match=complaint) as caught:
        on_reference(model_of([product], {"x": (3, 96)}, initializers=weights))
    assert "up_proj" in str(caught.value)


def test_a_stray_group_is_an_error():
    product, weights = projection(4, 32, 4, 16, "groups")
    inputs = {"x": normal(1, 32), "y3": np.int32([0] * 31 + [2])}
    del weights["y3"]
    with pytest.raises(rocfuse.Error, match="g_idx 2 is out of range for 2 blocks"):
        on_simulator(model_of([product], inputs, initializers=weights), inputs)


def test_siblings_and_epilogues_fuse_and_the_weights_stay_packed():
    q, k, v = (projection(16, 64, name=n, extras="packed" + " bias" * (n == "k")) for n in "qkv")
    down = projection(24, 16, 4, 16, source="q", name="d")
    nodes = [q[0], k[0], v[0], down[0], node("Tanh", "d")]
    weights, inputs = q[1] | k[1] | v[1] | down[1], {"x": normal(1, 64)}
    model = model_of(nodes, inputs, "y k v", weights)
    program = rocfuse.compile(model, arch="gfx1151")
    assert len(program.manifest.launches) == 2
    # The merged product gives the two siblings without a bias one of zeros.
    assert weight_bytes(program) == sum(x.nbytes for x in weights.values()) + 2 * 16 * 4
    for got, wanted in zip(program.run(inputs, device="sim"), on_onnxruntime(model, inputs)):
        assert_close(got, wanted, 1e-5)


@pytest.mark.slow
def test_each_number_of_rows_has_its_schedule():
    product, weights = projection(32, 128, extras="packed")
    model = model_of([product], {"x": ("batch", "length", 128)}, initializers=weights)
    program = rocfuse.compile(model, arch="gfx1201", dtype="f16")
    for rows, kind in ((1, "packed"), (3, "direct"), (90, ("gemm", "contract"))):
        inputs = {"x": normal(1, rows, 128)}
        assert_close(*program.run(inputs, device="sim"), *on_onnxruntime(model, inputs), 3e-3)
        manifest = program.planner.at({"batch": 1, "length": rows}).manifest
        assert manifest.kernels[manifest.launches[0].kernel].perf_config.startswith(kind)


INDICES = {"i": np.int64([[0, -1, 3], [4, 99, -6]])}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["", " z"])
def test_a_gather_from_bytes(bits, zeros):
    table = {"q": random_bytes(5, 6 * bits), "s": normal(5, 3)}
    table |= {"z": random_bytes(5, -(-3 * bits // 8))} if zeros else {}
    gather = microsoft("GatherBlockQuantized", "q i s" + zeros, bits=bits, block_size=16)
    assert_matches_onnxruntime([gather], INDICES, initializers=table)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("axis", "along"), [(0, 1), (1, 1), (1, 0)])
def test_a_gather_from_nibbles(dtype, axis, along):
    blocks = (19, 3) if along else (2, 35)
    table = {"q": random_bytes(19, 35).astype(dtype), "z": random_bytes(*blocks).astype(dtype)}
    axes = {"gather_axis": axis, "quantize_axis": along}
    gather = microsoft("GatherBlockQuantized", "q i s z", block_size=16, **axes)
    assert_matches_onnxruntime([gather], INDICES, initializers=table | {"s": normal(*blocks)})


def test_a_gather_unpacks_only_its_rows():
    table = {"q": random_bytes(999, 64).astype(ml_dtypes.int4), "s": normal(999, 2)}
    gather = microsoft("GatherBlockQuantized", "q i s", block_size=32)
    model = model_of([gather], INDICES, initializers=table)
    program = rocfuse.compile(model, arch="gfx942")
    assert (len(program.manifest.launches), weight_bytes(program)) == (1, 999 * (32 + 8))
    assert_close(*program.run(INDICES, device="sim"), *on_onnxruntime(model, INDICES), 0)


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes_codebooks(kind):
    product = microsoft("MatMulBnb4", "x q s", K=23, N=7, block_size=16, quant_type=kind)
    weights = {"q": np.arange(81, dtype=np.uint8) * 3, "s": normal(11)}
    assert_matches_onnxruntime([product], {"x": normal(3, 23)}, initializers=weights)


@pytest.mark.parametrize(
    ("dtype", "zeros", "axis"),
    [("int4", "", 0), ("uint4", "", 1), ("int4", " z", 1), ("uint2", " z", 0), ("int8", " z", 0)],
)
def test_dequantising_before_a_product_packs_along_the_sum(dtype, zeros, axis):
    dtype, order = np.dtype(dtype), slice(None, None, -1 if axis else 1)
    weights = {"q": random_bytes(*(75, 9)[order]).astype(dtype), "s": normal(*(3, 9)[order])}
    weights |= {"z": random_bytes(*(3, 9)[order]).astype(dtype)} if zeros else {}
    nodes = [
        node("DequantizeLinear", "q s" + zeros, "d", axis=axis, block_size=32),
        node("Transpose" if axis else "Identity", "d", "w"),
        node("MatMul", "x w"),
    ]
    inputs = {"x": normal(1, 75)}
    program = rocfuse.compile(model_of(nodes, inputs, "y", weights, 25), arch="gfx942")
    [kernel] = program.manifest.kernels.values()
    assert kernel.perf_config.startswith("packed")
    assert weight_bytes(program) <= 9 * (96 * ml_dtypes.iinfo(dtype).bits // 8 + 3 * 5)

    def spread(x):
        return np.moveaxis(x.astype(np.float32), axis, 0).repeat(32, 0)[:75]

    codes = np.moveaxis(weights["q"].astype(np.float32), axis, 0)
    dense = (codes - (spread(weights["z"]) if zeros else 0)) * spread(weights["s"])
    assert_close(*program.run(inputs, device="sim"), inputs["x"] @ dense, 1e-5)


def hip_result(text, result, *inputs):
    """`text` is one op on %0, %1 and so on. $0 is the type of %0, and OUTS the destination."""
    types = [str(TensorType.of(x)) for x in inputs]
    arguments = ", ".join(f"%{n}: {x}" for n, x in enumerate(types))
    text = re.sub(r"\$(\d)", lambda n: types[int(n[1])], text)
    module = f"""func.func @main_graph(%ctx: !hip.context, {arguments}) -> {result} {{
        %out = tensor.empty() : {result}
        %y = {text.replace("OUTS", f"outs(%out : {result})")} : {result}
        return %y : {result} }}"""
    return rocfuse.compile(module, arch="gfx942").run(list(inputs), device="sim")[0]


def test_hip_eps_product():
    (product, weights), x = projection(7, 96, extras="packed bias"), normal(1, 96)
    text = """hip.matmul_nbits(%ctx) ins(%0, %1, %2 : $0, $1, $2) zero_points(%3 : $3) bias(%4 : $4)
        OUTS {K = 96, N = 7, bits = 4, block_size = 32, accuracy_level = 4, zp_elem_size = 1}"""
    [wanted] = on_onnxruntime(model_of([product], {"x": x}, initializers=weights), {"x": x})
    assert_close(hip_result(text, "tensor<1x7xf32>", x, *weights.values()), wanted, 1e-5)


@pytest.mark.parametrize(
    ("stored", "flag", "has_zeros"),
    [("i1", "", False), ("i1", ", unsigned_quant_storage", False), ("u1", "", True)],
)
def test_hip_eps_gather(stored, flag, has_zeros):
    data, scales, rows = random_bytes(5, 16), normal(5, 2), np.int64([4, -5])
    given = [random_bytes(5, 2) & 15] * has_zeros
    text = f"""hip.gather_block_quantized(%ctx) ins(%0, %1, %2 : $0, $1, $2)
        {"zero_points(%3 : $3)" * has_zeros} OUTS
        {{bits = 4, block_size = 16, gather_axis = 0, quantize_axis = 1{flag}}}"""
    codes = np.stack([data & 15, data >> 4], -1).reshape(5, 32).astype(np.float32)
    zero = given[0].repeat(16, 1) if has_zeros else 8 if flag else np.float32(16) * (codes > 7)
    got = hip_result(text, "tensor<2x32xf32>", data.view(stored), rows, scales, *given)
    assert_close(got, ((codes - zero) * scales.repeat(16, 1))[rows], 0)


def test_hip_eps_codebook():
    weights, identity = {"q": random_bytes(16), "s": normal(2)}, {"x": np.eye(8, dtype=np.float32)}
    product = microsoft("MatMulBnb4", "x q s", K=8, N=4, block_size=16, quant_type=1)
    [wanted] = on_onnxruntime(model_of([product], identity, initializers=weights), identity)
    text = """hip.dequant_bnb4(%ctx) ins(%0, %1 : $0, $1) OUTS
        {K = 8, N = 4, block_size = 16, quant_type = 1}"""
    assert_close(hip_result(text, "tensor<4x8xf32>", *weights.values()), wanted.T, 0)


def test_blocks_that_do_not_cover_the_tensor_are_refused():
    dequantize = node("DequantizeLinear", "x s", axis=0, block_size=4, name="odd")
    inputs = {"x": random_bytes(8, 3)}
    with pytest.raises(rocfuse.Error, match="of 2x3, but has 3x3") as caught:
        on_reference(model_of([dequantize], inputs, initializers={"s": normal(3, 3)}), inputs)
    assert "odd" in str(caught.value)


def test_sub_byte_inputs_outputs_and_constants():
    nodes = [
        node("Transpose", "x", "t"),
        node("Cast", "t", "wide", to=onnx.TensorProto.INT32),
        node("QuantizeLinear", "f s z", "q"),
        node("Identity", "c", "same"),
    ]
    inputs = {"x": np.int8([[-8, -1, 0], [1, 7, 3]]).astype(ml_dtypes.int4), "f": normal(9) * 3}
    constants = {"s": np.float32(0.5), "z": np.asarray(-1, ml_dtypes.int2)}
    constants["c"] = np.asarray([9, 15], ml_dtypes.uint4)
    wide, q, same = on_simulator(model_of(nodes, inputs, "wide q same", constants, 25), inputs)
    assert wide.tolist() == [[-8, 1], [-1, 7], [0, 3]]
    assert q.tobytes() == np.clip(np.rint(inputs["f"] * 2) - 1, -2, 1).astype(q.dtype).tobytes()
    assert (q.dtype, same.dtype, same.tolist()) == (ml_dtypes.int2, ml_dtypes.uint4, [9, 15])


@pytest.mark.large
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_minilm_by_onnxruntimes_quantiser(form, tmp_path):
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    source, path = (
        Path(os.environ.get("ROCFUSE_TEST_MODELS", ""), "minilm.onnx"),
        tmp_path / "q.onnx",
    )
    if not source.exists():
        pytest.skip("ROCFUSE_TEST_MODELS has no minilm.onnx")
    ops = ("MatMul", "Gather") if form == "QOperator" else ("MatMul",)
    # For int4 tensors the quantiser raises the opset, but leaves the other nodes as they are.
    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    onnx.save(model, source := tmp_path / "floats.onnx")
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        model, block_size=32, quant_format=QuantFormat[form], op_types_to_quantize=ops
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    tokens = np.random.default_rng(0).integers(0, 2, (1, 24))
    given = {"input_ids": tokens * 999 + np.arange(24), "attention_mask": np.ones_like(tokens)}
    inputs = {x.name: given.get(x.name, tokens) for x in onnx.load(path).graph.input}
    shapes = dict.fromkeys(inputs, tokens.shape)
    program, in_floats = (rocfuse.compile(x, "gfx1151", shapes=shapes) for x in (path, source))
    assert weight_bytes(program) <= 1.1 * path.stat().st_size
    assert len(program.manifest.launches) <= len(in_floats.manifest.launches)
    for got, wanted in zip(program.run(inputs, device="sim"), on_onnxruntime(str(path), inputs)):
        assert_close(got, wanted, 1e-4)
