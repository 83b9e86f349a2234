"use strict";

/** @param {string} id */
const field = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const table = /** @type {HTMLTableElement} */ (document.querySelector("table"));
const headings = [...table.rows[0].cells];
const collator = new Intl.Collator(undefined, { numeric: true });
const order = { column: 0, sign: 1 };
let entries = readEntries(table);

/** @param {HTMLTableElement} source */
function readEntries(source) {
  return [...source.tBodies[0].rows].map((row) => ({
    row,
    name: row.cells[0].textContent ?? "",
    values: [...row.cells].map((cell) => Number(cell.dataset.value ?? 0)),
    isFile: row.cells[1].dataset.value !== undefined,
  }));
}

/** Shows the entries that pass the filter, folders first, in the chosen order. */
function show() {
  const words = field("filter").value.toLowerCase().split(/\s+/);
  const shown = entries.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word)));
  const { column, sign } = order;
  shown.sort(
    (a, b) =>
      Number(a.isFile) - Number(b.isFile) ||
      sign * (a.values[column] - b.values[column] || collator.compare(a.name, b.name)),
  );
  const body = document.createElement("tbody");
  for (const { row } of shown) body.append(row);
  table.tBodies[0].replaceWith(body);
  const total = `${entries.length} ${entries.length === 1 ? "item" : "items"}`;
  field("count").textContent = shown.length === entries.length ? total : `${shown.length} of ${total}`;
}

headings.forEach((heading, column) => {
  heading.addEventListener("click", () => {
    Object.assign(order, { column, sign: order.column === column ? -order.sign : 1 });
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    show();
  });
});
field("filter").addEventListener("input", show);
show();

// Uploads. Their controls are on the page only if the site takes them.

let authorization = "";
let uploads = Promise.resolve();

/** Waits for the sign-in form. */
async function signIn() {
  field("login").hidden = false;
  field("secret").select();
  await new Promise((resolve) => {
    field("login").onsubmit = (event) => resolve(event.preventDefault());
  });
  field("login").hidden = true;
  const pair = new TextEncoder().encode(`${field("user").value}:${field("secret").value}`);
  authorization = `Basic ${btoa(String.fromCharCode(...pair))}`;
}

/**
 * Sends a PUT. `fetch` cannot report an upload's progress.
 * @param {string} url
 * @param {File} file
 * @param {HTMLProgressElement} progress
 * @returns {Promise<XMLHttpRequest>}
 */
function put(url, file, progress) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("PUT", url);
    request.setRequestHeader("Authorization", authorization);
    request.upload.onprogress = (event) => (progress.value = event.loaded / (event.total || 1));
    request.onloadend = () => resolve(request);
    request.send(file);
  });
}

/**
 * Asks where an upload of this name stands, which changes nothing and tests the password without
 * sending the file. Leaving the browser's own credentials out keeps its login box away.
 * @param {string} url
 */
async function isRefused(url) {
  const headers = { Authorization: authorization, "Content-Range": "bytes */1" };
  return (await fetch(url, { method: "PUT", headers, credentials: "omit" })).status === 401;
}

/**
 * Queues one file, and shows its progress.
 * @param {string} path
 * @param {File} file
 */
function upload(path, file) {
  const item = field("uploads").appendChild(document.createElement("li"));
  const [state, progress] = [document.createElement("span"), document.createElement("progress")];
  item.append(path, state, progress);
  [state.textContent, progress.value] = ["waiting", 0];
  const url = path.split("/").map(encodeURIComponent).join("/");
  const send = async () => {
    const exists = (await fetch(url, { method: "HEAD" })).ok;
    if (exists && !confirm(`Replace ${path}?`)) return "skipped";
    while (await isRefused(url)) await signIn();
    state.textContent = "uploading";
    const { status, responseText } = await put(url, file, progress);
    if (status < 200 || status > 299) throw new Error(responseText || "the connection broke");
    progress.value = 1;
    return "done";
  };
  const last = (uploads = uploads
    .then(send)
    .catch((error) => {
      state.className = "failed";
      return String(error.message);
    })
    .then((outcome) => {
      state.textContent = outcome;
      if (uploads === last) void refresh();
    }));
}

async function refresh() {
  const page = new DOMParser().parseFromString(await (await fetch("./")).text(), "text/html");
  const fresh = page.querySelector("table");
  if (fresh) entries = readEntries(fresh);
  show();
}

/**
 * Uploads a dropped file, or all that a dropped folder holds.
 * @param {FileSystemEntry} entry
 */
function uploadEntry(entry) {
  if (entry.isFile) {
    /** @type {FileSystemFileEntry} */ (entry).file((file) => upload(entry.fullPath.slice(1), file));
    return;
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const readBatch = () =>
    reader.readEntries((batch) => {
      batch.forEach(uploadEntry);
      if (batch.length > 0) readBatch();
    });
  readBatch();
}

if (field("uploads")) {
  field("choose").addEventListener("change", () => {
    for (const file of field("choose").files ?? []) upload(file.name, file);
    field("choose").value = "";
  });
  for (const kind of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(kind, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dropping", kind === "dragover");
    });
  }
  document.addEventListener("drop", (event) => {
    for (const item of event.dataTransfer?.items ?? []) {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      if (entry?.isDirectory) uploadEntry(entry);
      else if (file) upload(file.name, file);
    }
  });
}
