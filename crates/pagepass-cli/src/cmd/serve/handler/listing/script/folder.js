// What the server has said about this folder, and about the visitor.

import { byId } from "./dom.js";
import { fold } from "./format.js";

/**
 * @typedef {object} State As in page.rs.
 * @property {string | null} user
 * @property {string} query
 * @property {string} version
 * @property {number | null} maxUpload
 * @property {boolean} hasAccounts
 * @property {boolean} hasSession
 * @property {boolean} mayWrite
 * @property {boolean} mayShare
 * @property {boolean} isDropBox
 */

/**
 * @typedef {object} Entry
 * @property {number} row Its place in the server's order.
 * @property {string} url Exact and relative, without a query. A folder's ends in a slash.
 * @property {string} name
 * @property {string} folded
 * @property {boolean} isFile
 * @property {number} size
 * @property {number} modified In seconds since 1970, or 0.
 */

/** Up to this many names are put in the order of the visitor's language. The server knows only ASCII's. */
const MOST_COLLATED = 3000;
/** A row as page.rs writes it, and as the browser gives it back. wget would take a plain `<a` for a link. */
const ROW = /<tr><td>[<]a href="([^"?]*)[^"]*">([^<]*)<\/a>(?:<\/td>)?<td data-value="(\d*)">[^<]*(?:<\/td>)?<td data-value="(\d+)"/g;
/** @type {Record<string, string>} */
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&amp;": "&", "&quot;": '"', "&nbsp;": "\u00a0" };

/** @param {string} html */
const unescaped = (html) => (html.includes("&") ? html.replace(/&\w+;/g, (entity) => ENTITIES[entity]) : html);

/**
 * The entries by name, folders first.
 * @param {string} html
 */
function entriesIn(html) {
  /** @type {Entry[]} */
  const entries = [];
  for (let found; (found = ROW.exec(html)); ) {
    const name = unescaped(found[2]);
    const [size, modified] = [Number(found[3]), Number(found[4])];
    entries.push({ row: entries.length, url: found[1], name, folded: fold(name), isFile: found[3] !== "", size, modified });
  }
  if (entries.length > MOST_COLLATED) return entries;
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  return entries.sort((a, b) => Number(a.isFile) - Number(b.isFile) || compare(a.name, b.name));
}

export const folder = {
  /** @type {State} */
  state: JSON.parse(byId("state").getAttribute("content") ?? ""),
  entries: entriesIn(document.querySelector("tbody")?.innerHTML ?? ""),
  /** Tells of each `change`. */
  events: new EventTarget(),
};

/**
 * Takes in a newer copy of this page.
 * @param {string} html
 */
export function adopt(html) {
  const state = /<meta id="state" content="([^"]*)">/.exec(html);
  if (!state) throw new Error("This folder can no longer be listed.");
  folder.state = JSON.parse(unescaped(state[1]));
  folder.entries = entriesIn(html.slice(html.lastIndexOf("<tbody>")));
  folder.events.dispatchEvent(new Event("change"));
}
