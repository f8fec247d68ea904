// The graph on screen: drawing it, moving about in it, and marking things in it.

const SMALLEST_READABLE = 0.4;
const DRAG_PIXELS = 4;

class GraphView {
  /** `onPick` gets the op, edge, launch or part that was clicked, or null for the background. */
  constructor(canvas, onPick) {
    this.canvas = canvas;
    this.things = new WeakMap();
    this.marked = new Map();
    this.listen(onPick);
  }

  arrange(cut) {
    const { clientWidth, clientHeight } = this.canvas.closest("main");
    const above = this.canvas.previousElementSibling.offsetHeight;
    return arrange(cut, {
      width: Math.max(clientWidth, 1),
      height: Math.max(clientHeight - above, 1),
    });
  }

  draw(cut) {
    [this.cut, this.picture, this.shapes] = [cut, this.arrange(cut), new Map()];
    const { boxes, cards, loose, neighbours, lines } = this.picture;
    this.scene = svg(
      "g",
      {},
      boxes.map((box) => this.drawBox(box)),
      lines.map((line) => this.drawLine(line)),
      boxes.map((box) => this.drawContents(box)),
      cards.map((card) => this.drawCard(card)),
      loose.map((spot) => this.drawSpot(spot, 0, 0)),
      neighbours.map((neighbour) => this.drawNeighbour(neighbour)),
    );
    this.canvas.replaceChildren(this.scene);
    for (const [name, things] of this.marked) this.mark(name, things);
    // What is too large to be read whole opens at its start, unless all of it was asked for.
    if (cut.isUnfolded || this.picture.scale >= READABLE) this.fit();
    else this.moveTo(MARGIN, MARGIN - this.picture.top * READABLE, READABLE);
  }

  shape(thing, element) {
    entry(this.shapes, thing, () => []).push(element);
    this.things.set(element, thing);
    return element;
  }

  drawBox({ launch, x, y, width, height }) {
    const place = { x: x - width / 2, y, width, height };
    return this.shape(
      launch,
      svg("rect", { class: "box", hue: launch.kernel.hue, rx: 7, ...place }),
    );
  }

  drawContents(box) {
    const { launch } = box;
    const left = box.x - box.width / 2;
    const text = (kind, y, words) =>
      svg("text", { class: kind, x: left + BOX.padding, y: box.y + y }, words);
    return svg(
      "g",
      { class: "contents", hue: launch.kernel.hue },
      text("heading", 16, clipped(launchName(launch), LONGEST_LABEL)),
      text("small", 29, timeLabel(launch)),
      [...box.spots.values()].map((spot) =>
        this.drawSpot(spot, left + box.inset, box.y + BOX.heading),
      ),
    );
  }

  drawCard({ thing, lines, meters, x, y, width, height }) {
    const baseline = (row) => (row + 1) * CARD.line;
    const sheet = (shift) =>
      svg("rect", { class: "sheet", x: shift, y: shift, width, height, rx: 6 });
    const meter = ({ kind, part, text }, row) =>
      svg(
        "g",
        { class: kind, transform: `translate(${CARD.padding} ${baseline(lines.length + row)})` },
        svg("rect", { class: "track", y: -8, width: CARD.bar, height: 8 }),
        svg("rect", { class: "filled", y: -8, width: CARD.bar * part, height: 8 }),
        svg("text", { x: CARD.bar + 6 }, text),
      );
    const element = svg(
      "g",
      {
        class: `card ${thing.kind ?? thing.is}`,
        hue: thing.kernel?.hue,
        transform: `translate(${x - width / 2} ${y})`,
      },
      svg("title", {}, lineage(thing).slice(1).map(partName).join(" › ")),
      (thing.kind === "repeat" ? [6, 3, 0] : [0]).map(sheet),
      lines.map(([kind, text], row) =>
        svg("text", { class: kind, x: CARD.padding, y: baseline(row) }, text),
      ),
      meters.map(meter),
    );
    element.style.setProperty("--heat", (thing.time / (this.cut.part.time || 1)) ** 0.7);
    return this.shape(thing, element);
  }

  drawNeighbour({ thing, text, x, y, width, height }) {
    const element = svg(
      "g",
      { class: "neighbour", transform: `translate(${x} ${y})` },
      svg("rect", { x: -width / 2, width, height, rx: height / 2 }),
      svg("text", { y: 15 }, text),
    );
    return this.shape(thing, element);
  }

  drawSpot({ op, x, y, width, height }, dx, dy) {
    const kinds = ["op", op.kind, op.launches.length > 1 ? "repeated" : ""];
    const element = svg(
      "g",
      { class: kinds.join(" "), transform: `translate(${x + dx} ${y + dy})` },
      svg("title", {}, op.place ?? op.label),
      svg("rect", { x: -width / 2, width, height, rx: op.name ? 4 : 16 }),
      svg("text", { y: 14 }, clipped(op.label, LONGEST_LABEL)),
      svg("text", { y: 26, class: "small" }, clipped(op.type, LONGEST_LABEL)),
    );
    return this.shape(op, element);
  }

  drawLine(line) {
    const { edge, isFused, isBundle, across } = line;
    const kinds = [
      "edge",
      !isFused && !isBundle && edge.reason ? "unfused" : "",
      isBundle ? "bundle" : "",
      across && !across.route ? "far" : "",
    ];
    const d = linePath(line, this.picture.layers);
    const paths = [svg("path", { d, class: "target" }), svg("path", { d, class: "stroke" })];
    return this.shape(edge, svg("g", { class: kinds.join(" ") }, paths));
  }

  /** Its own shapes, or else those of the cards that it is folded into. */
  shapesOf(thing) {
    const folded = (launch) => this.shapes.get(this.cut.holder(launch)) ?? [];
    if (thing === this.cut.part) return [];
    return this.shapes.get(thing) ?? (thing.launches ?? []).flatMap(folded);
  }

  /** Gives the class `name` to the shapes of `things`, and takes it from all others. */
  mark(name, things) {
    for (const element of this.canvas.querySelectorAll(`.${name}`)) element.classList.remove(name);
    this.marked.set(name, things);
    for (const element of things.flatMap((x) => this.shapesOf(x))) element.classList.add(name);
    this.canvas.classList.toggle(`has-${name}`, things.length > 0);
  }

  moveTo(x, y, scale) {
    this.view = { x, y, scale };
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.canvas.classList.toggle("distant", scale < SMALLEST_READABLE);
  }

  centre(x, y, scale) {
    const { clientWidth, clientHeight } = this.canvas;
    this.moveTo(clientWidth / 2 - x * scale, clientHeight / 2 - y * scale, scale);
  }

  fittingScale() {
    return Math.min(this.picture.scale, 1.25);
  }

  fit() {
    const { width, top, height } = this.picture;
    this.centre(width / 2, top + height / 2, this.fittingScale());
  }

  /** Brings an op or a launch to the middle, unless all of the picture can be read as it is. */
  reveal(thing) {
    if (this.picture.scale >= READABLE) return this.fit();
    const { x, y, scale } = this.view;
    const frame = this.canvas.getBoundingClientRect();
    const now = this.shapes.get(thing)[0].getBoundingClientRect();
    const middleX = (now.left + now.width / 2 - frame.left - x) / scale;
    const middleY = (now.top + Math.min(now.height / 2, 200 * scale) - frame.top - y) / scale;
    this.centre(middleX, middleY, Math.max(scale, 0.9));
  }

  zoom(factor, atX = this.canvas.clientWidth / 2, atY = this.canvas.clientHeight / 2) {
    const { x, y, scale } = this.view;
    const next = Math.min(Math.max(scale * factor, this.fittingScale() / 2), 4);
    this.moveTo(atX - ((atX - x) * next) / scale, atY - ((atY - y) * next) / scale, next);
  }

  pan(dx, dy) {
    this.moveTo(this.view.x + dx, this.view.y + dy, this.view.scale);
  }

  listen(onPick) {
    const { canvas } = this;
    let press = null;
    canvas.addEventListener("pointerdown", ({ button, clientX, clientY, target, pointerId }) => {
      if (button !== 0) return;
      press = { x: clientX, y: clientY, target, isDrag: false };
      canvas.setPointerCapture(pointerId);
    });
    canvas.addEventListener("pointermove", ({ clientX, clientY }) => {
      if (!press) return;
      const [dx, dy] = [clientX - press.x, clientY - press.y];
      if (!press.isDrag && Math.hypot(dx, dy) < DRAG_PIXELS) return;
      press = { x: clientX, y: clientY, isDrag: true };
      this.pan(dx, dy);
    });
    canvas.addEventListener("pointerup", () => {
      if (press && !press.isDrag)
        onPick(
          this.things.get(press.target.closest(".op, .edge, .box, .card, .neighbour")) ?? null,
        );
      press = null;
    });
    canvas.addEventListener("pointercancel", () => (press = null));
    const onWheel = (event) => {
      event.preventDefault();
      const frame = canvas.getBoundingClientRect();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.zoom(Math.exp(-pixels / 400), event.clientX - frame.left, event.clientY - frame.top);
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    const keys = new Map([
      ["ArrowLeft", () => this.pan(80, 0)],
      ["ArrowRight", () => this.pan(-80, 0)],
      ["ArrowUp", () => this.pan(0, 80)],
      ["ArrowDown", () => this.pan(0, -80)],
      ["+", () => this.zoom(1.5)],
      ["-", () => this.zoom(1 / 1.5)],
      ["0", () => this.fit()],
    ]);
    canvas.addEventListener("keydown", (event) => keys.get(event.key)?.());
  }
}
