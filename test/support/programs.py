"""Small Programs made by hand, so that the runtime is tested without the compiler."""

import numpy as np

from rocfuse.runtime.format.manifest import Buffer, Kernel, Launch, Manifest, PackingStep, Resources
from rocfuse.runtime.program import Program
from rocfuse.types.datatypes import DType, TensorType

# multiply(a, b, n, out) on n floats, where n is an i32. copy(source, n, out) on n bytes, where n
# is an i64; its bytes pass through shared memory beyond the first 48 KiB.
PTX = b"""
.version 7.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 tile[];

.visible .entry multiply(.param .u64 a, .param .u64 b, .param .u32 n, .param .u64 out) {
    .reg .pred %past; .reg .u32 %r<5>; .reg .u64 %a<4>; .reg .f32 %f<2>;
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    ld.param.u32 %r4, [n];
    setp.ge.u32 %past, %r3, %r4;
    @%past ret;
    mul.wide.u32 %a0, %r3, 4;
    ld.param.u64 %a1, [a]; add.u64 %a1, %a1, %a0; ld.global.f32 %f0, [%a1];
    ld.param.u64 %a2, [b]; add.u64 %a2, %a2, %a0; ld.global.f32 %f1, [%a2];
    mul.rn.f32 %f0, %f0, %f1;
    ld.param.u64 %a3, [out]; add.u64 %a3, %a3, %a0; st.global.f32 [%a3], %f0;
    ret;
}

.visible .entry copy(.param .u64 source, .param .u64 n, .param .u64 out) {
    .reg .pred %past; .reg .u32 %r<6>; .reg .u64 %a<4>;
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    cvt.u64.u32 %a0, %r3;
    ld.param.u64 %a1, [n];
    setp.ge.u64 %past, %a0, %a1;
    @%past ret;
    ld.param.u64 %a2, [source]; add.u64 %a2, %a2, %a0; ld.global.u8 %r4, [%a2];
    mov.u32 %r5, tile; add.u32 %r5, %r5, %r2;
    st.volatile.shared.u8 [%r5+60000], %r4; ld.volatile.shared.u8 %r4, [%r5+60000];
    ld.param.u64 %a3, [out]; add.u64 %a3, %a3, %a0; st.global.u8 [%a3], %r4;
    ret;
}
"""

_MODULE = """
gpu.module @kernels [#rocdl.target<chip = "gfx942">] {{
  gpu.func @{name}({parameters}) kernel {{
    %i = gpu.thread_id x
    %end = arith.index_cast %n : {count_type} to index
    %inside = arith.cmpi ult, %i, %end : index
    scf.if %inside {{ {body} }}
    gpu.return
  }}
}}
"""
# The same kernels for the simulator, on tensors of 60 bytes.
TARGET_IR = {
    "multiply": _MODULE.format(
        name="multiply",
        parameters="%a: memref<15xf32>, %b: memref<15xf32>, %n: i32, %out: memref<15xf32>",
        count_type="i32",
        body="""%x = memref.load %a[%i] : memref<15xf32>
                %y = memref.load %b[%i] : memref<15xf32>
                %z = arith.mulf %x, %y : f32
                memref.store %z, %out[%i] : memref<15xf32>""",
    ),
    "copy": _MODULE.format(
        name="copy",
        parameters="%source: memref<60xi8>, %n: i64, %out: memref<60xi8>",
        count_type="i64",
        body="""%x = memref.load %source[%i] : memref<60xi8>
                memref.store %x, %out[%i] : memref<60xi8>""",
    ),
}


def kernel(name):
    resources = Resources(vgprs=8, sgprs=16, lds_bytes=0, scratch_bytes=0)
    source, target_ir = f"// The source of {name} ✓", TARGET_IR[name]
    return Kernel(name, "elementwise", (name,), "elem:v1", 32, resources, PTX, source, target_ir)


def launch(name, reads, count, writes, size, lds_bytes=0):
    grid = (max(1, -(-count // 256)), 1, 1)
    args = (*reads, count, writes)
    return Launch(name, grid, (256, 1, 1), args, (writes,), len(reads) * size, size, lds_bytes)


def by_name(*items):
    return {item.name: item for item in items}


def scaling_manifest(arch="gfx942", shape=(3, 5)):
    """y = x * (2 * w.T), and z = y * x by way of a second product in the workspace."""
    type = TensorType(shape, DType.F32)
    buffers = by_name(
        Buffer("x", "input", type),
        Buffer("packed", "weight", type),
        Buffer("t", "workspace", type, offset=256),
        Buffer("y", "output", type),
        Buffer("z", "output", type),
    )
    launches = (
        launch("multiply", ("x", "packed"), type.size, "t", type.bytes),
        launch("multiply", ("t", "x"), type.size, "z", type.bytes),
        launch("copy", ("t",), type.bytes, "y", type.bytes, lds_bytes=65536),
    )
    packing = (
        PackingStep("turned", "transpose", ("w",), type, {"perm": [1, 0]}),
        PackingStep("packed", "mul", ("turned", "two"), type),
    )
    explanation = {
        "options": {"fusion": "none"},
        "kernels": {"copy": {"occupancy": 1.0}},
        "launches": [{"modelled_us": 2.5}],
    }
    kernels = by_name(kernel("multiply"), kernel("copy"))
    parameters = {"w": TensorType(shape[::-1], DType.F32)}
    return Manifest(
        arch, buffers, 256 + type.bytes, kernels, launches, parameters, packing, explanation
    )


LITERALS = {"two": np.array(2, np.float32)}


def random(seed, shape=(3, 5)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(shape=(3, 5)):
    return {"w": random(1000, shape[::-1])}


def scaling(arch="gfx942", shape=(3, 5)):
    return Program(scaling_manifest(arch, shape), weights(shape), LITERALS)


def assert_scaled(x, results):
    y = x * (2 * weights(x.shape)["w"].T)
    np.testing.assert_array_equal(np.stack(results), np.stack([y, y * x]), strict=True)


def copying(type, arch="gfx942"):
    """y = x, byte for byte."""
    buffers = by_name(Buffer("x", "input", type), Buffer("y", "output", type))
    launches = (launch("copy", ("x",), type.bytes, "y", type.bytes, lds_bytes=65536),)
    manifest = Manifest(
        arch, buffers, 0, by_name(kernel("copy")), launches if type.size else (), {}, ()
    )
    return Program(manifest, {}, {})
