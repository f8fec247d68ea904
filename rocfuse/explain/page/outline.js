// The parts as a tree in the side panel, with bars for where the time and the weights are.

const FEW_PARTS = 8;

const metersOf = (part) => [
  { kind: "time", part: timeShare(part), text: `${percent(timeShare(part))} ${micros(part.time)}` },
  { kind: "weights", part: weightShare(part), text: bytes(part.weightBytes) },
];

function meterCell(kind, part, text) {
  const cell = html("td", { class: `meter ${kind}` }, text);
  cell.style.setProperty("--part", part);
  return cell;
}

function outlineRow(part, depth, name) {
  const row = html(
    "tr",
    {},
    html("td", {}, name),
    meterCell("time", timeShare(part), percent(timeShare(part))),
    meterCell("weights", weightShare(part), bytes(part.weightBytes)),
  );
  row.style.setProperty("--depth", depth);
  return row;
}

/** The slowest come first, and the small ones share a row. Shares are judged within `whole`. */
function outlineRows(part, whole, depth) {
  const listsAll = depth === 0 && (part.kind === "repeat" || part.children.length <= FEW_PARTS);
  const isSmall = (child) => !listsAll && shareOf(child, whole) < SMALLEST_NOTED;
  const listed = part.children.filter((child) => !isSmall(child));
  if (part.kind !== "repeat") listed.sort((a, b) => b.time - a.time);
  const rows = listed.flatMap((child) => {
    const unfolds =
      child.kind !== "repeat" &&
      part.kind !== "repeat" &&
      shareOf(child, whole) >= SMALLEST_UNFOLDED;
    const below = unfolds ? outlineRows(child, whole, depth + 1) : [];
    return [outlineRow(child, depth, link(child, partName(child))), ...below];
  });
  const others = part.children.filter(isSmall);
  if (!others.length || (depth && !listed.length)) return rows;
  const rest = others.flatMap((child) => child.launches);
  const totals = { time: modelledTime(rest), weightBytes: weightBytes(rest) };
  return [
    ...rows,
    outlineRow(
      totals,
      depth,
      html("span", { class: "note" }, counted(others.length, "small part", "small parts")),
    ),
  ];
}

function outline(part) {
  const headings = ["Part", "Time", "Weights"].map((heading) => html("th", {}, heading));
  return html(
    "table",
    { class: "outline" },
    html("thead", {}, html("tr", {}, headings)),
    html("tbody", {}, outlineRows(part, part, 0)),
  );
}
