"""Hand-written kernels whose workgroups hand each other partial sums, or wait for each other."""

from support.simulated_kernels import target_ir

MEMORY = "memref<?xf32, 1>"
THREADS = 64
PARAMETERS = f"%x: {MEMORY}, %y: {MEMORY}, %parts: {MEMORY}, %flags: !llvm.ptr<1>"
PRELUDE = f"""
    %zero = arith.constant 0.0 : f32
    %i0 = arith.constant 0 : i32
    %i1 = arith.constant 1 : i32
    %first = arith.cmpi eq, %tid, %c0 : index
    %mirror = arith.subi %c{THREADS - 1}, %tid : index
    %box = memref.view %lds[%c0][] : memref<16xi8, 3> to memref<1xi32, 3>"""


def fence(order, scope="DEVICE"):
    return f'llvm.fence syncscope("{scope}") {order}'


def by_first(statement):
    return f"scf.if %first {{ {statement} }}"


def add(amount, order="monotonic", pointer="%flag"):
    return f'llvm.atomicrmw add {pointer}, {amount} syncscope("DEVICE") {order} : !llvm.ptr<1>, i32'


def poll(order="monotonic"):
    attributes = "{alignment = 4 : i64} : !llvm.ptr<1> -> i32"
    return f'llvm.load %flag atomic syncscope("DEVICE") {order} {attributes}'


def point(name, index):
    return f"""{name}_at = arith.index_cast {index} : index to i32
        {name} = llvm.getelementptr %flags[{name}_at] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32"""


def place(name, row, column="%tid"):
    return f"""{name}_row = arith.muli {row}, %c{THREADS} : index
        {name} = arith.addi {name}_row, {column} : index"""


def handoff_ir(body, chip="gfx942", parameters=PARAMETERS):
    scope = "device" if chip.startswith("sm_") else "agent"
    return target_ir(parameters, (PRELUDE + "\n" + body).replace("DEVICE", scope), chip, 16)


def tree_sum_ir(chip="gfx942", fan=4, levels=1, tiles=1, **changes):
    """y[tile] = the sum of the rows x[tile], one for each of `fan ** levels` workgroups.

    Each level adds the mirror images of its parts, so no thread reads what its like wrote.
    `changes` replace the steps that order memory.
    """
    steps = {
        "release": fence("release") + "\n gpu.barrier",
        "order": "monotonic",
        "announce": "gpu.barrier",
        "acquire": fence("acquire"),
        "reset": by_first(f"%was = {add('%minus')}"),
        "before_overwrite": "gpu.barrier",
    } | changes
    groups = fan**levels
    body = f"""%last = arith.constant {fan - 1} : i32
    %minus = arith.constant {-fan} : i32
    scf.for %tile = %c0 to %c{tiles} step %c1 {{
      %base = arith.muli %tile, %c{groups} : index
      %slot = arith.addi %base, %bid : index
      {place("%mine", "%slot")}
      %sum = memref.load %x[%mine] : {MEMORY}
      memref.store %sum, %parts[%mine] : {MEMORY}"""
    for level in range(levels):
        span = fan ** (level + 1)
        # Names that end in _ are made distinct for each level.
        text = f"""
        %node_ = arith.divui %slot, %c{span} : index
        %head_ = arith.muli %node_, %c{span} : index
        %counter_ = arith.addi %head_, %c{level} : index
        {point("%flag", "%counter_")}
        {steps["release"]}
        %ticket_ = scf.if %first -> i32 {{
          %old = {add("%i1", steps["order"])}
          scf.yield %old : i32
        }} else {{ scf.yield %i0 : i32 }}
        {by_first("memref.store %ticket_, %box[%c0] : memref<1xi32, 3>")}
        {steps["announce"]}
        %place_ = memref.load %box[%c0] : memref<1xi32, 3>
        %is_last_ = arith.cmpi eq, %place_, %last : i32
        scf.if %is_last_ {{
          {steps["acquire"]}
          {steps["reset"]}
          %sum_ = scf.for %i = %c0 to %c{span} step %c{span // fan} iter_args(%s = %zero) -> f32 {{
            %part = arith.addi %head_, %i : index
            {place("%at", "%part", "%mirror")}
            %v = memref.load %parts[%at] : {MEMORY}
            %t = arith.addf %s, %v : f32
            scf.yield %t : f32
          }}"""
        if level + 1 < levels:
            text += f"""
            {steps["before_overwrite"]}
            {place("%over_", "%head_")}
            memref.store %sum_, %parts[%over_] : {MEMORY}"""
        else:
            text += f"""
            {place("%to", "%tile")}
            memref.store %sum_, %y[%to] : {MEMORY}"""
        for name in (
            "node_",
            "head_",
            "counter_",
            "ticket_",
            "place_",
            "is_last_",
            "sum_",
            "over_",
        ):
            text = text.replace(f"%{name}", f"%{name}{level}")
        body += text.replace("%flag", f"%flag{level}").replace(f"%flag{level}s", "%flags")
    return handoff_ir(body + "}" * levels + "\n gpu.barrier }", chip)
