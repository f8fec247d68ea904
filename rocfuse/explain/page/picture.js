// Where everything in the graph goes: cards for what is folded, a box with its ops for each launch
// that is open, and the wires.

const CHARACTER = 6.7;
const LONGEST_LABEL = 32;
const BOX = { padding: 10, heading: 36, gap: 14 };
const CARD = { padding: 8, line: 15, bar: 44, character: 7.3 };
const LAYER_GAP = 24;
const MARGIN = 28;
const GUTTER = 40;
const LANE = 7;
const LONGEST_WIRE = 24;
const MOST_COLUMNS = 40;
const COMFORTABLE = 0.9;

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

/** Its `lines` are the path to it, its name and a note. A minor one has only its name. */
function newCard(thing, cut) {
  const isMinor = cut.shown.size > MOST_UNFOLDED && shareOf(thing, cut.part) < SMALLEST_NOTED;
  const count = counted(launchCount(thing.launches), "launch", "launches");
  const note = [thing.is === "part" ? count : `launch ${thing.number}`, stagesOf(thing)];
  const name = clippedAtStart(partName(thing), LONGEST_LABEL);
  const whole = [
    ["small", clippedAtStart(cut.pathTo(thing), LONGEST_LABEL)],
    ["heading", name],
    ["small", note.filter(Boolean).join(", ")],
  ];
  const lines = isMinor ? [["name", name]] : whole.filter(([, text]) => text);
  const meters = isMinor ? [] : metersOf(thing).filter(({ part }) => part > 0);
  const widths = [
    ...lines.map(([kind, text]) => text.length * (kind === "heading" ? CARD.character : CHARACTER)),
    ...meters.map(({ text }) => CARD.bar + CARD.padding + textWidth(text)),
  ];
  const height = (lines.length + meters.length) * CARD.line + CARD.padding;
  return { thing, lines, meters, width: Math.max(...widths) + 2 * CARD.padding, height };
}

/** Stands for a part outside the one on show, which this reads from or is read by. */
function newNeighbour(thing, word) {
  const text = `${word} ${clippedAtStart(partName(thing), LONGEST_LABEL - 5)}`;
  return { thing, text, width: textWidth(text) + 20, height: 22 };
}

/** Lays a cut out for a window of the size `room`. At its `scale`, the picture fits in that. */
function arrange(cut, room) {
  const wiring = new Wiring(cut);
  const [boxes, cards, loose] = [wiring.boxes, wiring.cards, wiring.loose].map((x) => [
    ...x.values(),
  ]);
  const neighbours = [...wiring.before.values(), ...wiring.after.values()];
  boxes.forEach(layOutBox);
  const wires = allWires(wiring.across);
  for (const wire of wires) {
    if (wire.from.launch) wire.fromX = wire.value.x + wire.from.inset - wire.from.width / 2;
    if (wire.to.launch) wire.toX = wire.port.x + wire.to.inset - wire.to.width / 2;
  }
  const middle = ({ launch, thing = launch }) =>
    sum(thing.launches, ({ number }) => number) / thing.launches.length;
  const inOrder = [...boxes, ...cards].sort((a, b) => middle(a) - middle(b));
  const nodes = [...inOrder, ...loose, ...neighbours];
  const layers = layOut(nodes, wires, { spacing: 20, longestWire: LONGEST_WIRE });
  const size = foldIntoColumns(layers, room);
  return { boxes, cards, loose, neighbours, layers, lines: wiring.lines, ...size };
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

/** The layers as `count` columns of about one height, and the size of them all. */
function columnsOf(layers, count, room) {
  const limit = layers.at(-1).bottom / count + 1;
  const byNumber = [];
  for (const layer of layers) {
    (byNumber[Math.floor((layer.top + layer.bottom) / 2 / limit)] ??= []).push(layer);
  }
  const columns = byNumber.filter(Boolean).map((members) => {
    const leaving = members.at(-1).filter((node) => node.below.length);
    const lanes = LANE * sum(leaving, (node) => node.exits?.size ?? 1);
    const width = Math.max(rightEdge(members.flat()) - leftEdge(members.flat()), 0);
    const height = members.at(-1).bottom - members[0].top;
    return { members, lanes, width, height, detour: lanes && lanes + GUTTER / 2 };
  });
  const top = -greatest(columns, ({ detour }) => detour);
  const width = sum(columns, (column) => column.width + column.lanes + GUTTER) - GUTTER;
  const height = greatest(columns, (column) => column.height + column.detour) - top;
  const scale = Math.min(room.width / (width + 2 * MARGIN), room.height / (height + 2 * MARGIN));
  return { columns, top, width, height, scale };
}

/** A deep model is cut into columns, like a newspaper: the fewest that are easy to read. */
function foldIntoColumns(layers, room) {
  stack(layers, LAYER_GAP);
  const counts = Array.from({ length: Math.min(layers.length, MOST_COLUMNS) }, (_, n) => n + 1);
  const choices = counts.map((count) => columnsOf(layers, count, room));
  const enough = Math.min(
    COMFORTABLE,
    greatest(choices, ({ scale }) => scale),
  );
  const { columns, ...size } = choices.find(({ scale }) => scale >= enough);
  let left = 0;
  for (const { members, lanes, width, height } of columns) {
    stack(members, LAYER_GAP);
    const column = { right: left + width, bottom: height, lanes: new Map() };
    for (const layer of members) {
      layer.column = column;
      for (const node of layer) node.x += left;
    }
    left = column.right + GUTTER + lanes;
  }
  return size;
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
