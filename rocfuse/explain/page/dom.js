// Building elements, and spelling quantities. Strings only ever become text nodes or attribute
// values, never markup, so a name from the model cannot be anything but text.

const byId = (id) => document.getElementById(id);

function filled(node, { hue, onclick, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (hue !== undefined) node.style.setProperty("--hue", hue);
  if (onclick) node.addEventListener("click", onclick);
  for (const child of children.flat(2)) if (child !== null) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const facts = (pairs) =>
  pairs.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value)));

// Ties go to even, as they do in the terminal's tables.
const tenths = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  roundingMode: "halfEven",
}).format;

function scaled(number, base, units) {
  const power = Math.floor(Math.log(Math.max(number, 1)) / Math.log(base));
  const unit = Math.min(power, units.length - 1);
  return `${unit ? tenths(number / base ** unit) : number} ${units[unit]}`.trim();
}

const bytes = (number) => scaled(number, 1024, ["B", "KiB", "MiB", "GiB"]);
const amount = (number) => scaled(number, 1000, ["", "k", "M", "G", "T"]);
const micros = (number) => `${tenths(number)} µs`;
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const clippedAtStart = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;
const percent = (part) => `${(100 * part).toFixed(part < 0.1 ? 1 : 0)}%`;

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const greatest = (items, of) => items.reduce((most, item) => Math.max(most, of(item)), -Infinity);
const least = (items, of) => -greatest(items, (item) => -of(item));

/** The entry of `map` for `key`, which `make` gives the first time. */
function entry(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}
