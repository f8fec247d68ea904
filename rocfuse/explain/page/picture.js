// Where everything in the graph goes: a box for each launch with its ops inside, and the wires.
//
// An op that several launches compute has a spot in each. One in no launch, such as an input or
// a reshape that only renames a buffer, stands by itself.

const CHARACTER = 6.7;
const LONGEST_LABEL = 32;
const BOX = { padding: 10, heading: 36, gap: 14 };
const LAYER_GAP = 34;
const GUTTER = 60;
const LANE = 7;
const LONGEST_WIRE = 24;
const TALLEST_SINGLE_COLUMN = 1500;

const textWidth = (text) => Math.min(text.length, LONGEST_LABEL) * CHARACTER;
const timeLabel = (launch) => `${micros(launch.modelled_us)} modelled`;
const newPort = (pin) => ({ width: 2, height: 0, pin });

function newSpot(op) {
  return { op, width: Math.max(textWidth(op.label), textWidth(op.type) * 0.85) + 16, height: 32 };
}

function newBox(launch) {
  const spots = new Map(launch.ops.map((op) => [op, newSpot(op)]));
  return { launch, spots, entries: new Map(), exits: new Map(), wires: new Map() };
}

/** `lines` are the edges as drawn, each a list of wires: out of a box, across, and into a box. */
function arrange(aspect) {
  const boxes = new Map(launches.map((launch) => [launch, newBox(launch)]));
  const loose = new Map();
  const unread = [];
  const looseSpot = (op) => entry(loose, op, () => (unread.push(op), newSpot(op)));
  const across = new Map();
  const lines = [];

  function wire(among, from, to) {
    const make = () => ({ from, to, fromX: 0, toX: 0, value: from });
    return entry(
      entry(among, from, () => new Map()),
      to,
      make,
    );
  }

  function connect(edge, spot, box) {
    const { producer } = edge;
    if (box?.spots.has(producer)) {
      lines.push({
        edge,
        isFused: true,
        to: [box, wire(box.wires, box.spots.get(producer), spot)],
      });
      return;
    }
    const source = boxes.get(producer.storedBy);
    const exit = source
      ? entry(source.exits, producer, () => newPort("bottom"))
      : looseSpot(producer);
    const port = box ? entry(box.entries, producer, () => newPort("top")) : spot;
    lines.push({
      edge,
      from: source && [source, wire(source.wires, source.spots.get(producer), exit)],
      across: Object.assign(wire(across, exit, port), {
        from: source ?? exit,
        to: box ?? port,
        port,
      }),
      to: box && [box, wire(box.wires, port, spot)],
    });
  }

  for (const op of ops.values()) if (!op.launches.length) looseSpot(op);
  for (const box of boxes.values()) {
    for (const [op, spot] of box.spots) for (const edge of op.incoming) connect(edge, spot, box);
  }
  for (const op of unread) for (const edge of op.incoming) connect(edge, loose.get(op));

  boxes.forEach(layOutBox);
  const wires = allWires(across);
  for (const wire of wires) {
    if (wire.from.launch) wire.fromX = wire.value.x + wire.from.inset - wire.from.width / 2;
    if (wire.to.launch) wire.toX = wire.port.x + wire.to.inset - wire.to.width / 2;
  }
  const nodes = [...boxes.values(), ...loose.values()];
  const layers = layOut(nodes, wires, { spacing: 26, longestWire: LONGEST_WIRE });
  const size = foldIntoColumns(layers, aspect);
  return { boxes: [...boxes.values()], loose: [...loose.values()], layers, lines, ...size };
}

const allWires = (among) => [...among.values()].flatMap((wires) => [...wires.values()]);

function layOutBox(box) {
  const spots = [...box.spots.values()];
  const wires = allWires(box.wires);
  const nodes = [...box.entries.values(), ...spots, ...box.exits.values()];
  box.layers = layOut(nodes, wires, { spacing: 12 });
  const { width, height } = stack(box.layers, BOX.gap);
  for (const port of box.entries.values()) port.y = -BOX.heading;
  const heading = Math.max(textWidth(launchName(box.launch)), textWidth(timeLabel(box.launch)));
  box.width = Math.max(width, heading) + 2 * BOX.padding;
  box.height = BOX.heading + height + (box.exits.size ? 0 : BOX.padding);
  box.inset = (box.width - width) / 2;
}

/** A deep model is cut into columns, like a newspaper, so that it fills the window. */
function foldIntoColumns(layers, aspect) {
  const whole = stack(layers, LAYER_GAP);
  const span = (layer) =>
    greatest(layer, (n) => n.x + n.width / 2) - least(layer, (n) => n.x - n.width / 2);
  const usual = (1.6 * sum(layers, (layer) => Math.max(span(layer), 0))) / layers.length + 80;
  const count = Math.max(1, Math.round(Math.sqrt((whole.height * aspect) / usual)));
  const limit = whole.height > TALLEST_SINGLE_COLUMN ? whole.height / count : Infinity;
  const columns = [];
  for (const layer of layers) {
    const number = Math.floor((layer.top + layer.bottom) / 2 / limit);
    (columns[number] ??= []).push(layer);
  }
  let [left, top, bottom] = [0, 0, 0];
  for (const members of columns.filter(Boolean)) {
    const size = stack(members, LAYER_GAP);
    const leaving = members.at(-1).filter((node) => node.below.length);
    const lanes = sum(leaving, (node) => node.exits?.size ?? 1);
    const column = { right: left + size.width, bottom: size.height, lanes: new Map() };
    for (const layer of members) {
      layer.column = column;
      for (const node of layer) node.x += left;
    }
    left = column.right + GUTTER + LANE * lanes;
    top = Math.min(top, -LANE * lanes);
    bottom = Math.max(bottom, size.height + LANE * lanes);
  }
  return { width: left - GUTTER, top, height: bottom - top };
}

/** SVG path data for a wire, in the coordinates of its `layers` moved by (`dx`, `dy`). */
function wirePath(wire, layers, dx = 0, dy = 0) {
  const point = (x, y) => `${(x + dx).toFixed(1)} ${(y + dy).toFixed(1)}`;
  const [start, end] = [wire.from.x + wire.fromX, wire.to.x + wire.toX];
  let path = `M${point(start, wire.from.y + wire.from.height)}`;
  const stub = LAYER_GAP / 2;
  if (!wire.route) return `${path}v${stub}M${point(end, wire.to.y - stub)}v${stub}`;
  let x = start;
  [...wire.route.map((waypoint) => waypoint.x), end].forEach((next, step) => {
    const [upper, lower] = [layers[wire.from.layer + step], layers[wire.from.layer + step + 1]];
    if (upper.column === lower.column) {
      const middle = (upper.bottom + lower.top) / 2;
      path += `L${point(x, upper.bottom)}`;
      path += `C${point(x, middle)} ${point(next, middle)} ${point(next, lower.top)}`;
    } else {
      const { right, bottom, lanes } = upper.column;
      const away = GUTTER / 2 + LANE * entry(lanes, wire.value, () => lanes.size);
      const corners = [
        [x, bottom + away],
        [right + away, bottom + away],
        [right + away, -away],
        [next, -away],
      ];
      path += corners.map((corner) => `L${point(...corner)}`).join("");
    }
    x = next;
  });
  return `${path}L${point(end, wire.to.y)}`;
}

function linePath({ from, across, to }, layers) {
  const inside = ([box, wire]) =>
    wirePath(wire, box.layers, box.x - box.width / 2 + box.inset, box.y + BOX.heading);
  return [from && inside(from), across && wirePath(across, layers), to && inside(to)].join("");
}
