// Making a folder, renaming, deleting and sharing.

import { ask, labelled } from "./dialog.js";
import { make, messageOf, notify } from "./dom.js";
import { folder } from "./folder.js";
import { counted } from "./format.js";
import { Refusal, address, refresh, request, signedIn } from "./server.js";

/** @param {string} url */
const withoutSlash = (url) => url.replace(/\/$/, "");

/**
 * Asks for a name until `act` takes its encoded form.
 * @param {string} title
 * @param {string} verb
 * @param {string} value
 * @param {(name: string) => Promise<unknown>} act
 */
async function askForName(title, verb, value, act) {
  const input = make("input", { value, required: true, autocapitalize: "none" });
  const checked = async () => {
    const name = input.value.trim();
    if (name.includes("/") || /^\.{0,2}$/.test(name)) throw new Error("A name cannot be empty, only dots, or have a slash.");
    if (name === value) return;
    await signedIn(() => act(encodeURIComponent(name))).catch((error) => {
      throw [405, 412].includes(error.status) ? new Error("That name is taken.") : error;
    });
  };
  const answer = ask({ title, body: [labelled("Name", input)], choices: [verb], act: checked });
  input.setSelectionRange(0, value.lastIndexOf(".") > 0 ? value.lastIndexOf(".") : value.length);
  if (await answer) await refresh();
}

export const makeFolder = () => askForName("New folder", "Create", "", (name) => request("MKCOL", address(name)));

/** @param {import("./folder.js").Entry} entry */
export function rename({ name, url }) {
  const move = (/** @type {string} */ Destination) => request("MOVE", withoutSlash(url), { Destination });
  return askForName(`Rename ${name}`, "Rename", withoutSlash(name), move);
}

/**
 * Deletes a file, or a folder with all that the user can see in it. The name itself is tried first,
 * so that a symlink to a folder goes, and not what it leads to.
 * @param {string} url
 * @param {() => void} onDeleted
 */
async function deleteTree(url, onDeleted) {
  const deleteName = () => signedIn(() => request("DELETE", withoutSlash(url)));
  try {
    await deleteName();
  } catch (error) {
    if (!(error instanceof Refusal && error.status === 409 && url.endsWith("/"))) throw error;
    /** @type {{entries: {url: string, modified: number}[]}} */
    const { entries } = await (await request("GET", `${url}?json&list`)).json();
    for (const entry of entries) {
      // Only a site that is mounted here has no time.
      if (entry.modified === 0 && entry.url.endsWith("/")) throw new Error("It holds another site.");
    }
    for (const entry of entries) await deleteTree(url + entry.url, onDeleted);
    await deleteName();
  }
  onDeleted();
}

/** @param {import("./folder.js").Entry[]} entries */
export async function remove(entries) {
  const what = entries.length === 1 ? entries[0].name : counted(entries.length, "item");
  const warning = entries.every((entry) => entry.isFile) ? "" : "Folders go with all that they hold. ";
  const body = [make("p", {}, `${warning}This cannot be undone.`)];
  if (!(await ask({ title: `Delete ${what}?`, body, choices: ["Delete"] }))) return;
  const failures = [];
  let deleted = 0;
  for (const { name, url, modified, isFile } of entries) {
    try {
      if (!isFile && modified === 0) throw new Error("It is another site.");
      await deleteTree(url, () => notify(`Deleting: ${counted(++deleted, "item")} so far`));
    } catch (error) {
      failures.push(`${name} was not deleted. ${messageOf(error)}`);
      if (error instanceof Refusal && [0, 401].includes(error.status)) break;
    }
  }
  const more = failures.length > 1 ? ` ${counted(failures.length - 1, "other")} failed too.` : "";
  notify(failures.length ? failures[0] + more : `Deleted ${counted(deleted, "item")}.`, failures.length > 0);
  await refresh();
}

/**
 * Makes a link to a file or a folder, and shows it.
 * @param {string} name
 * @param {string} url
 */
export async function share(name, url) {
  const choice = (/** @type {Record<string, string | number>} */ options) =>
    make("select", {}, ...Object.entries(options).map(([text, value]) => new Option(text, String(value))));
  const right = choice({ Download: "read", "Only upload": "write" });
  const seconds = choice({ "1 hour": 3600, "1 day": 86400, "7 days": 604800, "30 days": 2592000, "1 year": 31536000 });
  seconds.selectedIndex = 2;
  const link = make("input", { readOnly: true, onfocus: () => link.select() });
  const sign = async () => {
    const response = await signedIn(() => request("POST", `${url}?sign=${right.value}&seconds=${seconds.value}`));
    link.value = new URL(url + (await response.text()).trim(), location.origin + location.pathname).href;
  };
  const body = [labelled("It works for", seconds)];
  if (url.endsWith("/") && folder.state.mayWrite) body.unshift(labelled("Whoever has the link can", right));
  if (!(await ask({ title: `Share ${name}`, body, choices: ["Make link"], act: sign }))) return;
  const copy = async () => {
    link.select();
    // Plain HTTP has no clipboard object.
    if (navigator.clipboard) await navigator.clipboard.writeText(link.value);
    else if (!document.execCommand("copy")) throw new Error("Copy the selected link yourself.");
    notify("The link is copied.");
  };
  const label = `It works for ${seconds.selectedOptions[0].text}`;
  await ask({ title: `Link to ${name}`, body: [labelled(label, link)], choices: ["Copy"], dismissal: "Close", act: copy });
}
