// The page as a whole: totals, tabs, the selection and the search.

const BUILDERS = { kernels: kernelTable, launches: launchTable, unfused: unfusedTables, roofline };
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

function select(thing) {
  const related = {
    op: () => [...thing.incoming, ...thing.outgoing],
    edge: () => [thing.producer, thing.consumer],
    launch: () => [],
    kernel: () => thing.launches,
  };
  view.mark("selected", thing ? [thing, ...related[thing.is]()] : []);
  showDetails(thing);
}

function goTo(thing) {
  openTab("#graph");
  select(thing);
  view.reveal(thing.consumer ?? (thing.is === "kernel" ? thing.launches[0] : thing));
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
const typicalValues = report.symbols.map((symbol) => `${symbol.name} = ${symbol.typical}`);
byId("title").append(report.title, html("small", {}, [report.arch, ...typicalValues].join(", ")));
byId("totals").append(
  ...facts([
    ["ops", report.graph.ops.length],
    ["launches", launchCount(launches)],
    ["kernels", kernels.size],
    ["unfused edges", report.unfused.length],
    ["moved", bytes(sum(launches, (launch) => launch.bytes))],
    ["workspace", bytes(report.workspace_bytes)],
    ["modelled time", micros(modelledTime(launches))],
  ]),
);

// The graph is laid out for the space that it has, so it is made before any tab hides it.
const view = new GraphView(byId("canvas"), select);
byId("zoom-in").addEventListener("click", () => view.zoom(1.5));
byId("zoom-out").addEventListener("click", () => view.zoom(1 / 1.5));
byId("zoom-fit").addEventListener("click", () => view.fit());
listenToSearch(byId("search"), byId("matches"));
for (const tab of tabs) tab.addEventListener("click", () => openTab(tab.hash));
addEventListener("hashchange", showTab);
showTab();
select(null);
