// Which nodes a cut has, and which wires join them.
//
// An op that several launches compute has a spot in each. One in no launch, such as an input or
// a reshape that only renames a buffer, stands by itself, or is left out between cards.

class Wiring {
  constructor(cut) {
    this.cut = cut;
    [this.boxes, this.cards, this.loose] = [new Map(), new Map(), new Map()];
    [this.before, this.after, this.across] = [new Map(), new Map(), new Map()];
    /** The edges as drawn, each a list of wires: out of a box, across, and into a box. */
    this.lines = [];
    this.origins = new Map();
    for (const thing of cut.shown) {
      if (cut.opened.has(thing)) this.boxes.set(thing, newBox(thing));
      else this.cards.set(thing, newCard(thing, cut));
    }
    for (const op of ops.values()) if (this.standsAlone(op)) this.looseSpot(op);
    for (const box of this.boxes.values()) {
      for (const [op, spot] of box.spots) {
        for (const edge of op.incoming) this.connectInBox(edge, spot, box);
      }
    }
    for (const [op, spot] of this.loose) {
      for (const edge of op.incoming) this.connectLoose(edge, spot);
    }
    for (const launch of launches) if (!this.boxes.has(launch)) this.connectFolded(launch);
  }

  isInside(op) {
    return op.storedBy && this.cut.shown.has(this.cut.holder(op.storedBy));
  }

  /** Outputs do, and so do read-backs, branches and loops that follow a launch on show. */
  standsAlone(op) {
    const { cut } = this;
    if (op.launches.length) return false;
    if (cut.pinned.has(op) || (cut.part === model && cut.isUnfolded)) return true;
    if (op.kind === "opaque") return op.incoming.some((x) => cut.shown.has(x.producer.storedBy));
    if (op.kind !== "output") return false;
    return cut.part === model || storedSources(op).some((source) => this.isInside(source));
  }

  looseSpot(op) {
    return entry(this.loose, op, () => newSpot(op));
  }

  /** The ops that stand for `op`: itself, or its sources if it is left out. */
  drawnFor(op) {
    if (op.storedBy || op.kind === "input" || this.loose.has(op)) return [op];
    const sources = () => new Set(op.incoming.flatMap(({ producer }) => this.drawnFor(producer)));
    return entry(this.origins, op, () => [...sources()]);
  }

  connectInBox(edge, spot, box) {
    const { producer } = edge;
    if (box.spots.has(producer)) {
      const to = [box, wireOf(box.wires, box.spots.get(producer), spot)];
      this.lines.push({ edge, isFused: true, to });
      return;
    }
    const port = entry(box.entries, producer, () => newPort("top"));
    const to = [box, wireOf(box.wires, port, spot)];
    this.lines.push({ edge, to, ...this.leave(producer, box, port) });
  }

  connectLoose(edge, spot) {
    for (const op of this.drawnFor(edge.producer)) {
      this.lines.push({ edge, ...this.leave(op, spot, spot) });
    }
  }

  /** One line serves all the edges between two cards. */
  connectFolded(launch) {
    const holder = this.cut.holder(launch);
    const card = this.cards.get(holder);
    const incoming = launch.ops.flatMap((op) => op.incoming);
    for (const edge of incoming.filter(({ producer }) => !producer.launches.includes(launch))) {
      for (const op of this.drawnFor(edge.producer)) {
        const isOwn = op.storedBy && this.cut.holder(op.storedBy) === holder;
        if (isOwn || !(card || this.isInside(op))) continue;
        const node = card ?? entry(this.after, holder, () => newNeighbour(holder, "to"));
        const line = this.leave(op, node, node);
        if (!line.across.isDrawn) this.lines.push({ edge, isBundle: !line.from, ...line });
        line.across.isDrawn = true;
      }
    }
  }

  /** The wires from wherever `op` is drawn to the `port` of `node`. */
  leave(op, node, port) {
    const holder = op.storedBy && this.cut.holder(op.storedBy);
    const box = this.boxes.get(holder);
    let exit;
    if (box) exit = entry(box.exits, op, () => newPort("bottom"));
    else if (!holder) exit = this.looseSpot(op);
    else
      exit =
        this.cards.get(holder) ?? entry(this.before, holder, () => newNeighbour(holder, "from"));
    return {
      from: box && [box, wireOf(box.wires, box.spots.get(op), exit)],
      across: Object.assign(wireOf(this.across, exit, port), { from: box ?? exit, to: node, port }),
    };
  }
}

function wireOf(among, from, to) {
  const leaving = entry(among, from, () => new Map());
  return entry(leaving, to, () => ({ from, to, fromX: 0, toX: 0, value: from }));
}
