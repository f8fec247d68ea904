// The page as a whole: totals, tabs, the selection and the search.

const BUILDERS = {
  stages: stageTable,
  kernels: kernelTable,
  launches: launchTable,
  unfused: unfusedTables,
  roofline,
};
const LONGEST_SUBTITLE = 48;
if (stages.length === 1) document.querySelector("nav a[href='#stages']").remove();
const tabs = document.querySelectorAll("nav a");
const sections = [...document.querySelectorAll("section")];

function showTab() {
  const shown = sections.find((s) => `#${s.dataset.tab}` === location.hash) ?? sections[0];
  const { tab } = shown.dataset;
  for (const section of sections) section.hidden = section !== shown;
  for (const a of tabs) a.ariaCurrent = a.hash === `#${tab}` ? "page" : null;
  if (!shown.firstElementChild) shown.append(BUILDERS[tab]());
}

function openTab(hash) {
  location.hash = hash;
  showTab();
}

/** With nothing selected, the side panel is about the part on show. */
function select(thing) {
  const related = {
    op: () => [...thing.incoming, ...thing.outgoing],
    edge: () => [thing.producer, thing.consumer],
  };
  view.mark("selected", thing ? [thing, ...(related[thing.is]?.() ?? [])] : []);
  showDetails(thing ?? view.cut.part);
}

function showCut(cut) {
  const steps = lineage(cut.part).map((part) => html("li", {}, link(part)));
  byId("trail").replaceChildren(...steps);
  byId("unfold").textContent = cut.isUnfolded ? "Fold" : "Unfold all";
  byId("unfold").hidden = cut.isUnfolded && folded(cut.part).isUnfolded;
  view.draw(cut);
}

const folded = (part) => Cut.folded(part, (cut) => view.arrange(cut).scale >= READABLE);

/** Opens whatever hides an op or a launch. */
function uncover(thing) {
  if (view.shapes.has(thing) && (thing.is === "op" || view.cut.opened.has(thing))) return;
  const launch = thing.storedBy ?? thing.launches[0];
  const home = launch ?? storedSources(thing)[0]?.storedBy;
  const cut = view.cut.shown.has(home) ? view.cut : folded(home?.parent ?? model);
  if (launch) cut.opened.add(launch);
  else cut.pinned.add(thing);
  showCut(cut);
}

function goTo(thing) {
  openTab("#graph");
  if (thing.is === "part") {
    showCut(folded(thing));
    return select(null);
  }
  const target = thing.consumer ?? (thing.is === "op" ? thing : thing.launches[0]);
  if (target) {
    uncover(target);
    view.reveal(target);
  }
  select(thing);
}

/** A click on a card opens it. */
function pick(thing) {
  const isFolded = ["part", "launch"].includes(thing?.is) && !view.cut.opened.has(thing);
  if (isFolded) goTo(thing);
  else select(thing);
}

function listenToSearch(input, counter) {
  let [found, current] = [[], -1];
  const words = (thing) =>
    thing.is === "op" ? [thing.label, thing.name, thing.place] : [launchName(thing)];
  input.addEventListener("input", () => {
    const wanted = input.value.trim().toLowerCase();
    const matches = (thing) => words(thing).some((word) => word?.toLowerCase().includes(wanted));
    const isExact = (thing) => nameOf(thing).toLowerCase() === wanted;
    found = wanted ? [...ops.values(), ...launches].filter(matches) : [];
    found.sort((a, b) => isExact(b) - isExact(a));
    current = -1;
    view.mark("found", found);
    counter.value = wanted
      ? `${found.length} found${found.length ? "; Enter goes to each" : ""}`
      : "";
  });
  input.addEventListener("keydown", ({ key, shiftKey }) => {
    if (key !== "Enter" || !found.length) return;
    current = shiftKey ? (current < 1 ? found.length : current) - 1 : (current + 1) % found.length;
    counter.value = `${current + 1} of ${found.length}`;
    goTo(found[current]);
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") select(null);
    if (event.key !== "/" || event.target === input) return;
    event.preventDefault();
    input.focus();
  });
}

document.title = `${report.title} - rocfuse explain`;
const inputs = [...ops.values()].filter((op) => op.kind === "input");
const isGiven = ({ name }) => inputs.some((input) => input.type.includes(name));
const typicalValues = report.symbols.filter(isGiven).map((x) => `${x.name} = ${x.typical}`);
const subtitle = clipped([report.arch, ...typicalValues].join(", "), LONGEST_SUBTITLE);
byId("title").append(report.title, html("small", {}, subtitle));
byId("totals").append(
  ...facts([
    ["ops", report.graph.ops.length],
    ["launches", launchCount(launches)],
    ["kernels", kernels.size],
    ...(stages.length > 1 ? [["stages", stages.length]] : []),
    ["unfused edges", report.unfused.length],
    ["moved", bytes(sum(launches, (launch) => launch.bytes))],
    ["weights", bytes(sum(report.weights, Number))],
    ["workspace", bytes(report.workspace_bytes)],
    ["modelled time", micros(modelledTime(launches))],
  ]),
);

// The graph is laid out for the space that it has, so it is made before any tab hides it.
const view = new GraphView(byId("canvas"), pick);
showCut(folded(model));
byId("unfold").addEventListener("click", () => {
  const { part, isUnfolded } = view.cut;
  showCut(isUnfolded ? folded(part) : Cut.unfolded(part));
});
byId("zoom-in").addEventListener("click", () => view.zoom(1.5));
byId("zoom-out").addEventListener("click", () => view.zoom(1 / 1.5));
byId("zoom-fit").addEventListener("click", () => view.fit());
listenToSearch(byId("search"), byId("matches"));
for (const tab of tabs) tab.addEventListener("click", () => openTab(tab.hash));
addEventListener("hashchange", showTab);
showTab();
select(null);
