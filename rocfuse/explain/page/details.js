// The side panel: all that is known about one op, edge, launch, kernel, part or stage.

const MOST_LISTED = 200;

function nameOf(thing) {
  if (thing.is === "edge") return `${thing.producer.label} → ${thing.consumer.label}`;
  if (thing.is === "launch") return launchName(thing);
  if (thing.is === "part") return partName(thing);
  if (thing.is === "stage") return `Stage ${thing.number}`;
  return thing.is === "op" ? thing.label : thing.name;
}

const swatch = (kernel) => html("span", { class: "swatch", hue: kernel.hue });

/** A button that shows `thing` in the graph. */
function link(thing, text = nameOf(thing)) {
  const kernel = thing.is === "kernel" ? thing : thing.kernel;
  const onclick = (event) => {
    event.stopPropagation();
    goTo(thing);
  };
  return html("button", { class: "link", onclick }, kernel ? swatch(kernel) : null, text);
}

function listed(heading, items, describe) {
  if (!items.length) return [];
  const rows = items.slice(0, MOST_LISTED).map((item) => html("li", {}, describe(item)));
  if (items.length > rows.length)
    rows.push(html("li", {}, `and ${items.length - rows.length} more`));
  return [html("h3", {}, heading), html("ul", {}, rows)];
}

const note = (text) => (text ? html("p", { class: "note" }, text) : null);
const why = (edge) => note(edge.reason && `Unfused: ${edge.explanation}`);
const opWithPlace = (op) => [link(op), note(op.place)];
const edgeWithReason = (edge) => [link(edge), why(edge)];

function opDetails(op) {
  const known = [
    ["Op", op.name ?? `the model's ${op.kind}`],
    ["Place", op.place],
    ["Type", op.type],
  ];
  const constants = op.inputs.filter(({ source }) => source === null);
  return [
    html("dl", {}, facts(known.filter(([, value]) => value))),
    listed("Computed in", op.launches, (launch) => [
      link(launch),
      note(launch === op.storedBy && "Stores the result"),
    ]),
    listed("Reads", op.incoming, (edge) => [link(edge.producer), why(edge)]),
    listed("Weights and constants", constants, ({ type }) => type),
    listed("Read by", op.outgoing, (edge) => [link(edge.consumer), why(edge)]),
  ];
}

function edgeDetails(edge) {
  const { producer, consumer, reason } = edge;
  const isBetweenOps = producer.name && consumer.name;
  const verdict = reason
    ? [
        ["Unfused", edge.explanation],
        ["Reason code", reason],
      ]
    : [];
  if (!reason && isBetweenOps) verdict.push(["Fused", "the value is not read from memory"]);
  const pair = JSON.stringify([producer.id, consumer.id]).replace(",", ", ");
  const edit = `"${reason ? "force" : "forbid"}": [${pair}]`;
  return [
    html("dl", {}, facts([...verdict, ["Type", edge.type]])),
    listed("Producer", [producer], opWithPlace),
    listed("Consumer", [consumer], opWithPlace),
    isBetweenOps
      ? [html("h3", {}, "To ask for the opposite in a plan file"), html("code", {}, edit)]
      : [],
  ];
}

function kernelFacts(kernel) {
  const reason = recurrences.get(kernel.name)?.reason;
  return facts([
    ["Kind", kernel.kind],
    ...(reason ? [["Per step, since", reason]] : []),
    ["Registers", `${kernel.vgprs} VGPRs, ${kernel.sgprs} SGPRs`],
    ["LDS", bytes(kernel.lds_bytes)],
    ["Scratch", bytes(kernel.scratch_bytes)],
    ["Occupancy", `${kernel.occupancy} of ${product.most_occupancy} waves a SIMD`],
  ]);
}

const config = (kernel) => [
  html("h3", {}, kernel.config_origin ? `Config (${kernel.config_origin})` : "Config"),
  html("code", {}, kernel.perf_config),
];

function launchDetails(launch) {
  const touching = new Set(launch.ops.flatMap((op) => [...op.incoming, ...op.outgoing]));
  const isInside = (op) => op.launches.includes(launch);
  const crosses = ({ producer, consumer }) =>
    isInside(consumer) ? !isInside(producer) : producer.storedBy === launch;
  const own = [
    ["Modelled time", `${micros(launch.modelled_us)}, most of it ${launch.modelled_bound}`],
    ...(stagesOf(launch) ? [["Runs in", link(stages[launch.stage])]] : []),
    ["Weights", bytes(launch.weightBytes)],
    ["Reads", bytes(launch.bytes_read)],
    ["Writes", bytes(launch.bytes_written)],
    ["Vector instr.", amount(launch.instructions)],
    ["Matrix flops", `${amount(launch.matrix_flops)} ${launch.matrix_dtype ?? ""}`],
    ["Grid, block", `${launch.grid.join("×")}, ${launch.block.join("×")}`],
    ["Kernel", link(launch.kernel)],
  ];
  return [
    html("dl", {}, facts(own), kernelFacts(launch.kernel)),
    config(launch.kernel),
    listed(launch.source_ops.length ? "Source ops" : "Copies to", launch.ops, opWithPlace),
    listed(
      "Unfused edges",
      [...touching].filter((e) => e.reason && crosses(e)),
      edgeWithReason,
    ),
  ];
}

function kernelDetails(kernel) {
  const time = `${micros(modelledTime(kernel.launches))} in all`;
  return [
    html("dl", {}, facts([["Modelled time", time]]), kernelFacts(kernel)),
    config(kernel),
    listed("Launches", kernel.launches, (launch) => [link(launch), note(launch.ops.at(-1)?.place)]),
  ];
}

const totalsOf = (some) => [
  [
    "Modelled time",
    `${micros(modelledTime(some))}, ${percent(modelledTime(some) / model.time || 0)}`,
  ],
  ["Launches", launchCount(some)],
  ["Weights", bytes(weightBytes(some))],
  ["Moved", bytes(sum(some, (launch) => launch.bytes))],
];

function slowestKernels(some) {
  const byKernel = new Map();
  for (const launch of some) entry(byKernel, launch.kernel, () => []).push(launch);
  const slowest = [...byKernel].sort(([, a], [, b]) => modelledTime(b) - modelledTime(a));
  return listed("Kernels by modelled time", slowest, ([kernel, own]) => [
    link(kernel),
    html("span", { class: "note" }, ` ×${launchCount(own)}, ${micros(modelledTime(own))}`),
  ]);
}

function partDetails(part) {
  const where = stagesOf(part) ? [["Runs in", stagesOf(part)]] : [];
  const totals = facts([...totalsOf(part.launches), ...where]);
  return [html("dl", {}, totals), outline(part), slowestKernels(part.launches)];
}

function stageDetails(stage) {
  return [
    html("dl", {}, facts(totalsOf(stage.launches))),
    listed("Then the host does this", stage.ends, (end) => end),
    listed("Launches", stage.launches, (launch) => [link(launch), note(launch.ops.at(-1)?.place)]),
  ];
}

function overview() {
  const card = [
    ["Memory", `${product.memory_gb_per_s} GB/s`],
    ["Vector", `${product.vector_tflops} TFLOP/s`],
    ...Object.entries(product.matrix_tflops_by_dtype).map(([t, n]) => [
      `Matrix ${t}`,
      `${n} TFLOP/s`,
    ]),
    ["A launch", `${micros(product.launch_us)} modelled`],
  ];
  const ranges = report.symbols.map((x) => [x.name, `${x.typical}, of ${x.least} to ${x.most}`]);
  return [
    html("h2", {}, "Where the time and the weights are"),
    outline(model),
    note(report.caveat),
    html("h3", {}, "Reading the graph"),
    html(
      "p",
      {},
      "A card is a folded part, or a launch, and a stack of cards is a repeat. The slower a part, ",
      "the warmer its colour. Click a card to open it.",
    ),
    html(
      "p",
      {},
      "An open launch is a box, coloured by its kernel. Red edges are unfused, and dashed ops are ",
      "computed in several launches. A very long or backward edge is drawn as two dotted stubs.",
    ),
    html("p", {}, "Drag to pan and scroll to zoom. Click an op, an edge or a box for its details."),
    html("h3", {}, `Times are modelled for ${product.name}`),
    html("dl", {}, facts(card)),
    ranges.length
      ? [html("h3", {}, "Figures are for these sizes"), html("dl", {}, facts(ranges))]
      : [],
    slowestKernels(launches),
  ];
}

function showDetails(thing) {
  const describe = {
    op: opDetails,
    edge: edgeDetails,
    launch: launchDetails,
    kernel: kernelDetails,
    part: partDetails,
    stage: stageDetails,
  };
  const heading = () => html("h2", {}, html("small", {}, thing.is), link(thing));
  const contents = thing !== model ? [heading(), ...describe[thing.is](thing)] : overview();
  byId("details").replaceChildren(html("div", {}, contents));
  byId("details").scrollTop = 0;
}
