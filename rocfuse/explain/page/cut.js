// What the graph shows of one part: a cut through the tree of parts, as fine as can be read.

const READABLE = 0.8;
const MOST_UNFOLDED = 12;
const MOST_CARDS = 40;
const SMALLEST_UNFOLDED = 0.15;
const SMALLEST_NOTED = 0.03;

class Cut {
  /** Each of `shown` is a card, except that a launch in `opened` is a box with its ops. */
  constructor(part, shown, opened = []) {
    this.part = part;
    this.shown = new Set(shown);
    this.opened = new Set(opened);
    /** Ops of no launch that are drawn even between cards. */
    this.pinned = new Set();
  }

  static unfolded(part) {
    return new Cut(part, part.launches, part.launches);
  }

  /** Unfolds the slowest parts first, while `isReadable` holds. Repeats and loops stay folded. */
  static folded(part, isReadable) {
    if (part.launches.length <= MOST_UNFOLDED && !hasFolds(part)) {
      const whole = Cut.unfolded(part);
      if (part.launches.length === 1 || isReadable(whole)) return whole;
    }
    let cut = new Cut(part, part.children);
    const waiting = part.kind === "repeat" ? [] : [...part.children];
    while (waiting.length) {
      const next = waiting.sort((a, b) => a.time - b.time).pop();
      if (!["scope", "if"].includes(next.kind) || shareOf(next, part) < SMALLEST_UNFOLDED) continue;
      const shown = [...cut.shown].flatMap((each) => (each === next ? next.children : [each]));
      const finer = new Cut(part, shown);
      if (shown.length > MOST_CARDS || !isReadable(finer)) continue;
      cut = finer;
      waiting.push(...next.children);
    }
    return cut;
  }

  get isUnfolded() {
    return this.opened.size === this.part.launches.length;
  }

  /** What stands for a launch or a part: one of `shown`, or else the largest part outside. */
  holder(thing) {
    const [theirs, ours] = [lineage(thing), lineage(this.part)];
    return theirs.find((x) => this.shown.has(x)) ?? theirs.find((x) => !ours.includes(x));
  }

  /** The names that lead from the part on show to `thing`, without its own. */
  pathTo(thing) {
    const ours = lineage(this.part);
    const between = lineage(thing.parent).filter((part) => !ours.includes(part));
    return between.map((part) => part.label).join("/");
  }
}

const hasFolds = (part) =>
  part.children.some((x) => x.is === "part" && (x.kind !== "scope" || hasFolds(x)));
