// The report with its ids resolved: ops, kernels, launches and edges that refer to each other.

const report = JSON.parse(byId("report").textContent);
const { product } = report;
const GOLDEN_ANGLE = 137.508;

const kernels = new Map(
  Object.entries(report.kernels).map(([name, kernel], number) => {
    const hue = Math.round(210 + number * GOLDEN_ANGLE) % 360;
    return [name, { ...kernel, is: "kernel", name, hue, launches: [] }];
  }),
);

/** By id. The model's inputs and outputs are among them, as ops of their own kinds. */
const ops = new Map();

function addOp(op) {
  const added = { is: "op", label: op.id, launches: [], incoming: [], outgoing: [], ...op };
  ops.set(op.id, added);
  return added;
}

report.inputs.forEach((name, number) =>
  addOp({ id: `input:${number}`, label: name, kind: "input", type: "", inputs: [] }),
);
report.graph.ops.forEach(addOp);
const recurrences = new Map(report.recurrences.map((each) => [each.kernel, each]));
const outputs = new Map(
  report.graph.outputs.map((operand, number) => {
    const [id, label] = [`output:${number}`, report.outputs[number] ?? ""];
    return [label, addOp({ id, label, kind: "output", type: operand.type, inputs: [operand] })];
  }),
);

const launches = report.launches.map((facts) => {
  const kernel = kernels.get(facts.kernel);
  const launch = { ...facts, is: "launch", kernel };
  launch.ops = facts.source_ops.map((id) => ops.get(id));
  launch.bytes = facts.bytes_read + facts.bytes_written;
  // A vector instruction counts as two flops, as it does in a card's peak rate.
  launch.flops = facts.matrix_flops + 2 * facts.instructions;
  const copied = !launch.ops.length && outputs.get(facts.outputs[0]);
  if (copied) launch.ops.push(copied);
  for (const op of launch.ops) {
    op.launches.push(launch);
    if (facts.stored_ops.includes(op.id)) op.storedBy = launch;
  }
  kernel.launches.push(launch);
  return launch;
});

const reasons = new Map(report.unfused.map((edge) => [`${edge.producer} ${edge.consumer}`, edge]));
const edges = [];
for (const consumer of ops.values()) {
  const types = new Map(consumer.inputs.map(({ source, type }) => [ops.get(source), type]));
  types.delete(undefined);
  for (const [producer, type] of types) {
    const { reason, explanation } = reasons.get(`${producer.id} ${consumer.id}`) ?? {};
    const edge = { is: "edge", producer, consumer, type, reason, explanation };
    producer.type ||= type;
    producer.outgoing.push(edge);
    consumer.incoming.push(edge);
    edges.push(edge);
  }
}

/** The nearest ops before `op` that a launch stores. */
function storedSources(op) {
  const seen = new Set([op]);
  for (const each of seen) {
    if (!each.storedBy) for (const { producer } of each.incoming) seen.add(producer);
  }
  return [...seen].filter((each) => each.storedBy);
}

const modelledTime = (some) => sum(some, (launch) => launch.modelled_us);
const launchCount = (some) => sum(some, (launch) => launch.repeats);
const launchName = ({ number, kernel, repeats }) =>
  `#${number} ${kernel.name}${repeats > 1 ? ` ×${repeats}` : ""}`;

/** A weight that several of the launches read counts once. */
const weightBytes = (some) =>
  sum([...new Set(some.flatMap((launch) => launch.weights))], (n) => report.weights[n]);

/** The tree of parts. Its leaves are the launches, and both kinds have the same totals. */
function addPart({ kind, label, children, launch }, parent) {
  const part = kind === "launch" ? launches[launch] : { is: "part", kind };
  Object.assign(part, { label, parent });
  part.children = children.map((child) => addPart(child, part));
  part.launches = part.is === "part" ? part.children.flatMap((child) => child.launches) : [part];
  part.time = modelledTime(part.launches);
  part.weightBytes = weightBytes(part.launches);
  return part;
}

const model = addPart({ ...report.parts, label: report.title }, null);
const timeShare = (part) => part.time / (model.time || 1);
const weightShare = (part) => part.weightBytes / (model.weightBytes || 1);
const shareOf = (part, whole) =>
  Math.max(part.time / (whole.time || 1), part.weightBytes / (whole.weightBytes || 1));

/** From the model down to `part` itself. */
const lineage = (part) => (part ? [...lineage(part.parent), part] : []);
const copies = (part) => (part.kind === "repeat" ? ` ×${part.children.length}` : "");
const partName = (part) => (part.label || part.kernel.name) + copies(part);

const stages = report.stages.map((stage) => ({
  ...stage,
  is: "stage",
  launches: launches.filter((launch) => launch.stage === stage.number),
}));

/** Such as "stages 1–3", or nothing if the Program has only one. */
function stagesOf(part) {
  if (stages.length === 1 || !part.launches.length) return "";
  const [first, last] = [least, greatest].map((end) => end(part.launches, ({ stage }) => stage));
  return first === last ? `stage ${first}` : `stages ${first}–${last}`;
}
