// Downloading a selection as an archive. selection.rs reads these queries.

import { make } from "./dom.js";
import { folder } from "./folder.js";
import { address, request } from "./server.js";

/** Names are tried first, since they stay right when the folder changes. Proxies take URLs of 8 KiB. */
const LONGEST_NAMES = 4000;
/** The server takes 16 KiB. */
const LONGEST_QUERY = 15000;

/** @param {import("./folder.js").Entry[]} entries */
async function selectionQuery(entries) {
  if (entries.length === folder.entries.length) return "";
  const names = entries.map((entry) => `only=${entry.url}`).join("&");
  if (names.length <= LONGEST_NAMES) return names;
  const bits = new Uint8Array(Math.ceil(folder.entries.length / 8));
  for (const { row } of entries) bits[row >> 3] |= 1 << (row & 7);
  const deflated = new Response(new Blob([bits]).stream().pipeThrough(new CompressionStream("deflate")));
  const packed = new Uint8Array(await deflated.arrayBuffer());
  if (packed.length > LONGEST_QUERY * 0.75) throw new Error("The selection is too scattered for one download. Select fewer.");
  const text = btoa(String.fromCharCode(...packed)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return `rows=${folder.state.version}.${text}`;
}

/**
 * @param {"zip" | "tar"} format
 * @param {import("./folder.js").Entry[]} entries
 */
export async function download(format, entries) {
  const href = address("./", format, folder.state.mayWrite ? "list" : "", await selectionQuery(entries));
  // A refused download would say only "failed", or replace the page. HEAD has no words of its own.
  await request("HEAD", href).catch((error) => {
    throw [404, 409].includes(error.status) ? new Error("The folder has changed. Reload the page and select again.") : error;
  });
  make("a", { href, download: "" }).click();
}
