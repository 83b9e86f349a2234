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
let unfinished = 0;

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
 * @param {string | null} replaced The ETag of the file that the user agreed to replace.
 * @returns {Promise<XMLHttpRequest>}
 */
function put(url, file, progress, replaced) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("PUT", url);
    request.setRequestHeader("Authorization", authorization);
    request.setRequestHeader(replaced ? "If-Match" : "If-None-Match", replaced ?? "*");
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
function ask(url) {
  const headers = { Authorization: authorization, "Content-Range": "bytes */1" };
  return fetch(url, { method: "PUT", headers, credentials: "omit" });
}

/**
 * The ETag of the file that has this name, if there is one. A PUT that sends nothing is asked, since
 * a GET may be answered with a page that stands in for the file.
 * @param {string} url
 */
async function probe(url) {
  return (await ask(url)).headers.get("ETag");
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
    while ((await ask(url)).status === 401) await signIn();
    // 412 means that another writer came in between, so the user is asked again.
    for (let replaced = await probe(url); ; ) {
      if (replaced && !confirm(`Replace ${path}?`)) return "skipped";
      state.textContent = "uploading";
      const { status, responseText } = await put(url, file, progress, replaced);
      if (status >= 200 && status <= 299) break;
      const [before, now] = [replaced, await probe(url).catch(() => replaced)];
      if ((status !== 412 && status !== 0) || now === before) throw new Error(responseText || "the connection broke");
      replaced = now;
    }
    progress.value = 1;
    return "done";
  };
  unfinished += 1;
  const last = (uploads = uploads
    .then(send)
    .catch((error) => {
      state.className = "failed";
      return String(error.message);
    })
    .then((outcome) => {
      state.textContent = outcome;
      unfinished -= 1;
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
  window.addEventListener("beforeunload", (event) => {
    if (unfinished > 0) event.preventDefault();
  });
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
