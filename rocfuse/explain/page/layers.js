// A layered layout of a graph, top to bottom. It places the ops in a launch, and then the launches.
//
// A node has a `width` and a `height`, and gets its `layer` and the `x` of its centre.
// A wire runs `from` one node `to` another, `fromX` and `toX` off their centres. It gets a
// `route`: one waypoint for each layer that it crosses, shared by wires with the same `value`.
// A wire that would cross too many layers gets none, and nor does one that closes a cycle.

const SWEEPS = 6;

function layOut(nodes, wires, { spacing, longestWire = Infinity }) {
  const layers = assignLayers(nodes, wires);
  const trunks = new Map();
  for (const node of nodes) Object.assign(node, { above: [], below: [] });
  for (const wire of wires) {
    const length = wire.to.layer - wire.from.layer;
    if (length < 1 || length > longestWire) continue;
    const trunk = entry(trunks, wire.value, () => []);
    const join = (upper, lower) => {
      const offset = (upper === wire.from ? wire.fromX : 0) - (lower === wire.to ? wire.toX : 0);
      lower.above.push({ node: upper, offset });
      upper.below.push({ node: lower, offset: -offset });
    };
    for (let layer = wire.from.layer + trunk.length + 1; layer < wire.to.layer; layer++) {
      const waypoint = { layer, width: 0, height: 0, above: [], below: [] };
      join(trunk.at(-1) ?? wire.from, waypoint);
      trunk.push(waypoint);
      layers[layer].push(waypoint);
    }
    wire.route = trunk.slice(0, length - 1);
    join(wire.route.at(-1) ?? wire.from, wire.to);
  }

  for (const layer of layers) pack(layer, new Map(layer.map((node) => [node, 0])), spacing);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const [side, order] = sweep % 2 ? ["below", [...layers].reverse()] : ["above", layers];
    for (const layer of order) {
      const wanted = new Map(layer.map((node) => [node, wantedX(node, node[side])]));
      layer.sort((a, b) => wanted.get(a) - wanted.get(b));
      pack(layer, wanted, spacing);
    }
  }
  return layers;
}

/** Folding can make cycles. Each is broken at the earliest node that still waits for another. */
function withoutCycles(nodes, wires) {
  const leaving = new Map(nodes.map((node) => [node, []]));
  const waiting = new Map(nodes.map((node) => [node, 0]));
  for (const wire of wires) {
    leaving.get(wire.from).push(wire);
    waiting.set(wire.to, waiting.get(wire.to) + 1);
  }
  const [ready, kept] = [nodes.filter((node) => !waiting.get(node)), []];
  while (waiting.size) {
    const node = ready.pop() ?? waiting.keys().next().value;
    waiting.delete(node);
    for (const wire of leaving.get(node).filter(({ to }) => waiting.has(to))) {
      kept.push(wire);
      waiting.set(wire.to, waiting.get(wire.to) - 1);
      if (!waiting.get(wire.to)) ready.push(wire.to);
    }
  }
  return kept;
}

/** Each node as high as its inputs allow; then those with few inputs sink to their users. */
function assignLayers(nodes, wires) {
  for (const node of nodes) Object.assign(node, { layer: 0, users: [], inputs: 0, waiting: 0 });
  for (const { from, to } of withoutCycles(nodes, wires)) {
    from.users.push(to);
    to.waiting = ++to.inputs;
  }
  const order = nodes.filter((node) => !node.inputs);
  for (const node of order) {
    for (const user of node.users) {
      user.layer = Math.max(user.layer, node.layer + 1);
      if (--user.waiting === 0) order.push(user);
    }
  }
  const depth = Math.max(
    greatest(nodes, (node) => node.layer),
    0,
  );
  for (const node of order.reverse()) {
    if (node.pin) node.layer = node.pin === "top" ? 0 : depth;
    else if (node.users.length && node.inputs <= node.users.length) {
      node.layer = least(node.users, (user) => user.layer) - 1;
    }
  }
  const layers = Array.from({ length: depth + 1 }, () => []);
  for (const node of nodes) layers[node.layer].push(node);
  return layers;
}

/** Under or over its neighbours. Waypoints, which are easier to move, count for less. */
function wantedX(node, neighbours) {
  const weight = (neighbour) => (neighbour.node.width ? 1 : 0.05);
  if (!neighbours.length) return node.x;
  return sum(neighbours, (n) => weight(n) * (n.node.x + n.offset)) / sum(neighbours, weight);
}

/** As near to `wanted` as they can be without overlap: runs that collide move as one. */
function pack(layer, wanted, spacing) {
  const runs = [];
  let edge = 0;
  for (const node of layer) {
    const room = node.width + (node.width ? spacing : spacing / 2);
    const weight = node.width ? 1 : 0.05;
    node.x = edge + room / 2;
    edge += room;
    let run = { nodes: [node], weight, shift: wanted.get(node) - node.x };
    while (runs.length && runs.at(-1).shift > run.shift) {
      const left = runs.pop();
      const total = left.weight + run.weight;
      left.shift = (left.shift * left.weight + run.shift * run.weight) / total;
      left.weight = total;
      for (const member of run.nodes) left.nodes.push(member);
      run = left;
    }
    runs.push(run);
  }
  for (const run of runs) for (const node of run.nodes) node.x += run.shift;
}

const leftEdge = (nodes) => least(nodes, (node) => node.x - node.width / 2);
const rightEdge = (nodes) => greatest(nodes, (node) => node.x + node.width / 2);

/** Gives each layer a `top` and a `bottom`, and each node the `y` of its top. Returns the size. */
function stack(layers, gap) {
  const nodes = layers.flat();
  const left = leftEdge(nodes);
  let y = 0;
  for (const layer of layers) {
    layer.top = y;
    layer.bottom =
      y +
      Math.max(
        0,
        greatest(layer, (node) => node.height),
      );
    for (const node of layer) {
      node.x -= left;
      node.y = (layer.top + layer.bottom - node.height) / 2;
    }
    y = layer.bottom + gap;
  }
  return { width: Math.max(0, rightEdge(nodes)), height: y - gap };
}
