// From chosen and dropped files to the queue.

import { byId, messageOf, notify, onClick } from "./dom.js";
import { enqueue } from "./queue.js";
import { takesOneFile } from "./transfer.js";

/** @typedef {{path: string, file: File | null}} Item */

/**
 * Adds a dropped file, or all that a dropped folder holds. An empty folder is an item itself.
 * @param {FileSystemEntry} entry
 * @param {Item[]} items
 */
async function gather(entry, items) {
  const path = entry.fullPath.slice(1);
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => /** @type {FileSystemFileEntry} */ (entry).file(resolve, reject));
    items.push({ path, file });
    return;
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  for (let isFirst = true; ; isFirst = false) {
    /** @type {FileSystemEntry[]} */
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0 && isFirst) items.push({ path, file: null });
    if (batch.length === 0) return;
    await Promise.all(batch.map((inner) => gather(inner, items)));
  }
}

/** @param {Item[]} items */
function accept(items) {
  if (takesOneFile() && (items.length > 1 || !items[0]?.file)) notify("This link takes one file.", true);
  else enqueue(items);
}

/** @param {DataTransfer} dropped */
async function takeDrop(dropped) {
  // The browser lets go of these at the first wait.
  const found = [...dropped.items].map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  /** @type {Item[]} */
  const items = [];
  for (const { entry, file } of found) {
    if (entry?.isDirectory) await gather(entry, items);
    else if (file) items.push({ path: file.name, file });
  }
  accept(items);
}

export function startIntake() {
  byId("choose").multiple = !takesOneFile();
  for (const [button, id] of [["upload", "choose"], ["upload-folder", "choose-folder"]]) {
    onClick(button, () => byId(id).click());
    byId(id).addEventListener("change", () => {
      accept([...(byId(id).files ?? [])].map((file) => ({ path: file.webkitRelativePath || file.name, file })));
      byId(id).value = "";
    });
  }
  for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    document.addEventListener(kind, (event) => {
      if (byId("upload").hidden || !event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", kind === "dragover");
      if (kind !== "drop") return;
      notify("");
      takeDrop(event.dataTransfer).catch((error) => notify(`Nothing was sent: the folder cannot be read. ${messageOf(error)}`, true));
    });
  }
}
