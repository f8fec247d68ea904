// The graph on screen: drawing it, moving about in it, and marking things in it.

const MARGIN = 70;
const SMALLEST_READABLE = 0.4;
const DRAG_PIXELS = 4;

class GraphView {
  /** `onPick` gets the op, edge or launch that was clicked, or null for the background. */
  constructor(canvas, onPick) {
    this.canvas = canvas;
    this.shapes = new Map();
    this.things = new WeakMap();
    this.marked = new Map();
    this.picture = arrange(Math.max(canvas.clientWidth, 1) / Math.max(canvas.clientHeight, 1));
    const { boxes, loose, lines } = this.picture;
    this.scene = svg(
      "g",
      {},
      boxes.map((box) => this.drawBox(box)),
      lines.map((line) => this.drawLine(line)),
      boxes.map((box) => this.drawContents(box)),
      loose.map((spot) => this.drawSpot(spot, 0, 0)),
    );
    canvas.append(this.scene);
    this.listen(onPick);
    this.fit();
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
    const { edge, isFused, across } = line;
    const kinds = [
      "edge",
      !isFused && edge.reason ? "unfused" : "",
      across && !across.route ? "far" : "",
    ];
    const d = linePath(line, this.picture.layers);
    const paths = [svg("path", { d, class: "target" }), svg("path", { d, class: "stroke" })];
    return this.shape(edge, svg("g", { class: kinds.join(" ") }, paths));
  }

  /** Gives the class `name` to the shapes of `things`, and takes it from all others. */
  mark(name, things) {
    for (const element of this.marked.get(name) ?? []) element.classList.remove(name);
    this.marked.set(
      name,
      things.flatMap((thing) => this.shapes.get(thing) ?? []),
    );
    for (const element of this.marked.get(name)) element.classList.add(name);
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
    const { width, height } = this.picture;
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(clientWidth / (width + 2 * MARGIN), clientHeight / (height + 2 * MARGIN), 1.25);
  }

  fit() {
    const { width, top, height } = this.picture;
    this.centre(width / 2, top + height / 2, this.fittingScale());
  }

  /** Brings an op or a launch to the middle, large enough to read. */
  reveal(thing) {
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
        onPick(this.things.get(press.target.closest(".op, .edge, .box")) ?? null);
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
