// The rows: their order, the filter, and the selection. Only those that were scrolled to are built.

import { byId, make, reveal, write } from "./dom.js";
import { folder } from "./folder.js";
import { counted, dayFormat, fold, grouped, sizeText, timeFormat } from "./format.js";
import { address } from "./server.js";

/** @typedef {import("./folder.js").Entry} Entry */

/** The rows that are built at a time. */
const BATCH = 60;
const table = /** @type {HTMLTableElement} */ (document.querySelector("table"));
const headings = [...table.rows[0].cells];
const rows = table.tBodies[0];

/** Kept in the history, so that Back brings it back. */
const view = { filter: "", column: 0, isReversed: false, built: BATCH, ...history.state };
/** @type {Entry[]} */
let ordered = [];
/** @type {Entry[]} Those that pass the filter. */
let shown = [];
/** @type {Set<Entry>} Never one that the filter hides, since it could be deleted unseen. */
let selected = new Set();
let lastClicked = 0;

export const selection = () => shown.filter((entry) => selected.has(entry));

/**
 * Sorts by a number, and then as they were. A typed array is sorted without a call for each
 * comparison, so each key holds the number above the entry's place, which takes 20 bits.
 * @param {Entry[]} entries
 * @param {(entry: Entry) => number} valueOf
 */
function sortedBy(entries, valueOf) {
  const keys = new BigUint64Array(entries.length);
  const halves = new Uint32Array(keys.buffer);
  entries.forEach((entry, at) => {
    const value = Math.min(valueOf(entry), 2 ** 44 - 1);
    halves[2 * at] = (value % 2 ** 12) * 2 ** 20 + at;
    halves[2 * at + 1] = value / 2 ** 12;
  });
  keys.sort();
  return entries.map((_, at) => entries[halves[2 * at] % 2 ** 20]);
}

function sortRows() {
  const { column, isReversed } = view;
  const firstFile = folder.entries.findIndex((entry) => entry.isFile);
  const split = firstFile < 0 ? folder.entries.length : firstFile;
  const [folders, files] = [folder.entries.slice(0, split), folder.entries.slice(split)].map((entries) => {
    const sorted = column ? sortedBy(entries, (entry) => (column === 1 ? entry.size : entry.modified)) : entries;
    return isReversed ? sorted.reverse() : sorted;
  });
  ordered = folders.concat(files);
  headings.forEach((heading, at) => {
    heading.ariaSort = at !== column ? null : isReversed ? "descending" : "ascending";
  });
}

/** @param {number} count How many rows to build. */
function filterRows(count) {
  view.filter = byId("filter").value;
  shown = ordered;
  for (const word of fold(view.filter).split(/\s+/)) {
    if (word) shown = shown.filter((entry) => entry.folded.includes(word));
  }
  if (selected.size && selected.size > selection().length) selected = new Set(selection());
  const total = counted(ordered.length, "item");
  write("count", shown.length === ordered.length ? total : `${grouped(shown.length)} of ${total}`);
  lastClicked = 0;
  rows.replaceChildren();
  buildRows(count);
}

/** @param {number} count */
function buildRows(count) {
  for (const entry of shown.slice(rows.rows.length, rows.rows.length + count)) {
    const box = make("input", { type: "checkbox", ariaLabel: `Select ${entry.name}` });
    const time = entry.modified * 1000;
    rows.insertRow().append(
      make("td", {}, make("label", {}, box), make("a", { href: address(entry.url) }, entry.name)),
      make("td", {}, entry.isFile ? sizeText(entry.size) : ""),
      make("td", {}, ...(time ? [dayFormat.format(time), make("span", {}, ` ${timeFormat.format(time)}`)] : [])),
    );
  }
  view.built = Math.max(rows.rows.length, BATCH);
  table.createTFoot().hidden = rows.rows.length === shown.length;
  showSelection();
  history.replaceState(view, "");
}

function showSelection() {
  rows.querySelectorAll("input").forEach((box, at) => (box.checked = selected.has(shown[at])));
  const [count, { mayWrite, mayShare }] = [selected.size, folder.state];
  Object.assign(byId("all"), { checked: count > 0 && count === shown.length, indeterminate: count > 0 && count < shown.length });
  write("selected", `${grouped(count)} selected`);
  reveal({ selection: count, share: mayShare && count === 1, rename: mayWrite && count === 1, delete: mayWrite });
}

/** @param {Entry[]} entries */
export function select(entries) {
  selected = new Set(entries);
  showSelection();
}

/**
 * Moves the keyboard to a row, if there is one.
 * @param {number} at
 */
function focusRow(at, what = "a") {
  if (at === rows.rows.length) buildRows(BATCH);
  /** @type {HTMLElement | null | undefined} */ (rows.rows[at]?.querySelector(what))?.focus();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const target = /** @type {HTMLElement} */ (event.target);
  if (event.altKey || event.ctrlKey || event.metaKey || target.closest("dialog")) return;
  const at = target.closest("tbody") ? (target.closest("tr")?.sectionRowIndex ?? -1) : -1;
  const isFilter = target.id === "filter";
  if (isFilter && ["ArrowDown", "Enter"].includes(event.key)) focusRow(0);
  else if (at >= 0 && event.key === "ArrowDown") focusRow(at + 1, target.localName);
  else if (at > 0 && event.key === "ArrowUp") focusRow(at - 1, target.localName);
  else if (!isFilter && (event.key === "/" || (at === 0 && event.key === "ArrowUp"))) byId("filter").select();
  else if (at >= 0 && event.key === " " && target.localName === "a") rows.rows[at].querySelector("input")?.click();
  else if (!isFilter && event.key === "Escape") select([]);
  else return;
  event.preventDefault();
}

/** @param {MouseEvent} event With Shift, it reaches back to the last click. */
function onRowClick({ target, shiftKey }) {
  if (!(target instanceof HTMLInputElement)) return;
  const at = target.closest("tr")?.sectionRowIndex ?? 0;
  const from = shiftKey ? lastClicked : at;
  for (const entry of shown.slice(Math.min(from, at), Math.max(from, at) + 1)) {
    selected[target.checked ? "add" : "delete"](entry);
  }
  lastClicked = at;
  showSelection();
}

export function startTable() {
  headings.forEach((heading, column) => {
    heading.querySelector("button")?.addEventListener("click", () => {
      Object.assign(view, { column, isReversed: view.column === column && !view.isReversed });
      sortRows();
      filterRows(BATCH);
    });
  });
  byId("filter").addEventListener("input", () => filterRows(BATCH));
  byId("all").addEventListener("change", () => select(byId("all").checked ? shown : []));
  byId("more").addEventListener("click", () => focusRow(rows.rows.length));
  rows.addEventListener("click", onRowClick);
  document.addEventListener("keydown", onKey);
  const nearEnd = new IntersectionObserver((seen) => seen.at(-1)?.isIntersecting && buildRows(BATCH), { rootMargin: "600px" });
  nearEnd.observe(byId("more"));
  folder.events.addEventListener("change", () => {
    const urls = new Set([...selected].map((entry) => entry.url));
    selected = new Set(folder.entries.filter((entry) => urls.has(entry.url)));
    sortRows();
    filterRows(view.built);
  });
  // The user may have begun to type while the rows arrived.
  byId("filter").value ||= view.filter;
  sortRows();
  filterRows(view.built);
}
