"""Lines of target IR that make pointers and buffer descriptors, for the simulator's tests."""

OUT_OF_RANGE = -(2**31)
LDS_BARRIER = "gpu.barrier memfence [#gpu.address_space<workgroup>]"


def pointer(name, memref, memref_type):
    """%name points to the start of the memref."""
    return f"""%{name}_at = memref.extract_aligned_pointer_as_index {memref}
            : {memref_type} -> index
        %{name}_bits = arith.index_cast %{name}_at : index to i64
        %{name} = llvm.inttoptr %{name}_bits : i64 to !llvm.ptr<{memref_type[-2]}>"""


def descriptor(base, size, chip, flags=None, stride=0):
    """%rsrc, by default with the flags that Composable Kernel gives a raw buffer on the chip."""
    if flags is None:
        flags = {"gfx9": 0x00020000, "gfx10": 0x31014000}.get(chip[:-2], 0x31004000)
    return f"""%stride = arith.constant {stride} : i16
        %flags = arith.constant {flags} : i32
        %rsrc = rocdl.make.buffer.rsrc {base}, %stride, {size}, %flags
            : !llvm.ptr<1> to !llvm.ptr<8>"""


def per_thread(name, column):
    """%name_wide as an i64 and %name as an i32, from a column of %table."""
    return f"""%{name}_row = arith.muli %i, %c4 : index
        %{name}_cell = arith.addi %{name}_row, %c{column} : index
        %{name}_wide = memref.load %table[%{name}_cell] : memref<?xi64, 1>
        %{name} = arith.trunci %{name}_wide : i64 to i32"""


def only_if(name, comparison, *lines):
    return "\n".join([f"%{name} = arith.cmpi {comparison}", f"scf.if %{name} {{", *lines, "}"])
