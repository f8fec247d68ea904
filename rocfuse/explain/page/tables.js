// The tables of stages, kernels, launches and unfused edges. A click on a heading sorts by it.

/** A column with a `key` sorts by that number, and shows it by `format`. */
const numeric = (heading, key, format = String) => ({ heading, key, show: (x) => format(key(x)) });
const textual = (heading, show, kind = "") => ({ heading, show, kind });

function table(columns, things) {
  const classOf = (column) => ({ class: column.key ? "number" : column.kind });
  const rows = things.map((thing) => {
    const cells = columns.map((column) => html("td", classOf(column), column.show(thing)));
    return { thing, element: html("tr", { onclick: () => select(thing) }, cells) };
  });
  const body = html(
    "tbody",
    {},
    rows.map((row) => row.element),
  );
  const headings = columns.map((column, number) => {
    const text = (row) => row.element.cells[number].textContent;
    const compare = column.key
      ? (a, b) => column.key(a.thing) - column.key(b.thing)
      : (a, b) => text(a).localeCompare(text(b), "en", { numeric: true });
    const onclick = () => {
      const isFalling = headings[number].ariaSort !== "descending";
      for (const heading of headings) heading.ariaSort = null;
      headings[number].ariaSort = isFalling ? "descending" : "ascending";
      rows.sort((a, b) => (isFalling ? compare(b, a) : compare(a, b)));
      for (const row of rows) body.append(row.element);
    };
    return html("th", classOf(column), html("button", { onclick }, column.heading));
  });
  return html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
}

function stageTable() {
  function name(stage) {
    const cell = html("span", { class: "nested" }, link(stage), ` ${stage.role}`);
    cell.style.setProperty("--depth", stage.depth);
    return cell;
  }
  const columns = [
    textual("Stage", name),
    numeric("Launches", (stage) => launchCount(stage.launches)),
    numeric("Modelled time", (stage) => modelledTime(stage.launches), micros),
    textual(
      "Then the host does this",
      (stage) => stage.ends.map((end) => html("div", {}, end)),
      "note",
    ),
  ];
  const about = "A stage's launches run together. Between stages, the host may wait for the GPU. ";
  return html("div", {}, html("p", {}, about, report.caveat), table(columns, stages));
}

function kernelTable() {
  const total = modelledTime(launches);
  const columns = [
    textual("Kernel", link),
    numeric("Launches", (k) => launchCount(k.launches)),
    numeric("Modelled time", (k) => modelledTime(k.launches), micros),
    numeric(
      "Share",
      (k) => modelledTime(k.launches) / total,
      (x) => `${(100 * x).toFixed(1)}%`,
    ),
    numeric("Bytes", (k) => sum(k.launches, (launch) => launch.bytes), bytes),
    numeric("VGPRs", (k) => k.vgprs),
    numeric("LDS", (k) => k.lds_bytes, bytes),
    numeric("Scratch", (k) => k.scratch_bytes, bytes),
    numeric(
      "Occupancy",
      (k) => k.occupancy,
      (n) => `${n} of ${product.most_occupancy}`,
    ),
    textual("Origin", (k) => k.config_origin),
    textual("Config", (k) => k.perf_config, "one-line"),
  ];
  return table(columns, [...kernels.values()]);
}

function launchTable() {
  const columns = [
    textual("Launch", link),
    numeric("Modelled time", (launch) => launch.modelled_us, micros),
    numeric("Weights", (launch) => launch.weightBytes, bytes),
    textual("Most of it", (launch) => launch.modelled_bound),
    numeric("Reads", (launch) => launch.bytes_read, bytes),
    numeric("Writes", (launch) => launch.bytes_written, bytes),
    numeric("Flops", (launch) => launch.flops, amount),
    textual("Source ops", (launch) => launch.source_ops.join(" "), "note"),
  ];
  return table(columns, launches);
}

function unfusedTables() {
  const byReason = new Map();
  for (const edge of edges) if (edge.reason) entry(byReason, edge.reason, () => []).push(edge);
  const columns = [
    textual("Edge", link),
    textual("Type", (edge) => edge.type),
    textual("The consumer's place", (edge) => edge.consumer.place ?? "", "note"),
  ];
  const groups = [...byReason].sort(([, a], [, b]) => b.length - a.length);
  const folded = groups.map(([reason, alike]) => {
    const heading = [html("b", {}, `${alike.length} × ${reason}`), ` ${alike[0].explanation}`];
    return html("details", {}, html("summary", {}, heading), table(columns, alike));
  });
  return html("div", {}, folded.length ? folded : html("p", {}, "No edge is unfused."));
}
