// Requests, signing in and out, and the server's refusals in plain words.

import { ask, labelled } from "./dialog.js";
import { make } from "./dom.js";
import { adopt, folder } from "./folder.js";

/** Kept beside the cookie, which a restart of the server or another replica may not know. */
let authorization = "";
/** @type {Promise<boolean> | undefined} */
let signingIn;

/** A status that is no success. 0 means that no answer came. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} text The response's body.
   */
  constructor(status, text = "") {
    super(explain(status, /^\d{3} [^:\n]*: (.*)\n$/.exec(text)?.[1] ?? ""));
    this.status = status;
  }
}

/** @type {Record<string, string>} By the server's own words, or else by status. */
const EXPLANATIONS = {
  "the name is hidden": "Names that start with a dot are not accepted here.",
  "a directory has that name; add the file's name to the URL": "A folder has that name.",
  "a file is in the way": "A file has the name that the folder needs.",
  "the directory is not empty": "It holds files that are hidden from you.",
  "you are not among the writers here": "You may not change files here.",
  0: "The server cannot be reached.",
  401: "You are not signed in.",
  404: "It is no longer there.",
  413: "It is larger than the server accepts.",
  414: "The name is too long.",
  507: "The server's disk is full.",
};

/**
 * @param {number} status
 * @param {string} why
 */
function explain(status, why) {
  const sentence = why ? `${why[0].toUpperCase()}${why.slice(1)}.` : `The server refused (error ${status}).`;
  return EXPLANATIONS[why] ?? EXPLANATIONS[status] ?? sentence;
}

/**
 * The address of a relative URL, with the link that this page was reached by.
 * @param {string} url
 * @param {string[]} parameters Already encoded.
 */
export function address(url, ...parameters) {
  const query = [folder.state.query.slice(1), ...parameters].filter(Boolean).join("&");
  return query ? `${url}?${query}` : url;
}

/**
 * What each request carries. The first keeps the browser's own password box away.
 * @returns {Record<string, string>}
 */
export function ownHeaders() {
  return { "X-Requested-With": "pagepass", ...(authorization && { Authorization: authorization }) };
}

/**
 * Throws a Refusal unless it succeeds.
 * @param {string} method
 * @param {string} url
 * @param {Record<string, string>} headers
 * @param {AbortSignal} [signal]
 */
export async function request(method, url, headers = {}, signal) {
  const options = { method, headers: { ...ownHeaders(), ...headers }, signal };
  // `fetch` refuses a URL with a password in it, which this page's own may have.
  const response = await fetch(new URL(url, location.origin + location.pathname), { ...options, cache: "no-store" }).catch(() => null);
  if (!response?.ok) throw new Refusal(response?.status ?? 0, await response?.text().catch(() => ""));
  return response;
}

/**
 * Runs `attempt`, and once more after signing in if that was what it lacked.
 * @template T
 * @param {() => Promise<T>} attempt
 */
export async function signedIn(attempt) {
  const before = authorization;
  try {
    return await attempt();
  } catch (error) {
    if (!(error instanceof Refusal && error.status === 401)) throw error;
    // Another request may have had the user sign in meanwhile.
    if (authorization === before && !(await signIn())) throw error;
    return attempt();
  }
}

export async function refresh() {
  if (folder.state.isDropBox) return;
  // Without `list`, an index.html that was just uploaded might answer.
  adopt(await (await request("GET", address("./", folder.state.mayWrite ? "list" : ""))).text());
}

/** Asks for a secret until it is right or the user gives up. All who need it share one question. */
export function signIn() {
  return (signingIn ??= askForSecret().finally(() => (signingIn = undefined)));
}

async function askForSecret() {
  const user = make("input", { name: "username", autocomplete: "username", autocapitalize: "none" });
  const secret = make("input", { name: "password", type: "password", autocomplete: "current-password", required: true });
  const act = async () => {
    const pair = new TextEncoder().encode(`${user.value.trim()}:${secret.value.trim()}`);
    const offered = `Basic ${btoa(String.fromCharCode(...pair))}`;
    await request("POST", "./?sign-in", { Authorization: offered }).catch((error) => {
      throw error.status === 401 ? new Error("The user name, password or token is wrong.") : error;
    });
    authorization = offered;
    await refresh();
  };
  const body = [labelled("User name (none for a token)", user), labelled("Password or token", secret)];
  return Boolean(await ask({ title: "Sign in", body, choices: ["Sign in"], act }));
}

export async function signOut() {
  // Only this kind of request can have a browser replace a password that its own box took.
  const leaving = new XMLHttpRequest();
  leaving.open("POST", "./?sign-out", true, "signed-out", "-");
  leaving.setRequestHeader("X-Requested-With", "pagepass");
  await new Promise((resolve) => {
    leaving.onloadend = resolve;
    leaving.send();
  });
  if (leaving.status !== 204) throw new Refusal(leaving.status, leaving.responseText);
  authorization = "";
  // The next page may be the browser's password box, with this one still behind it.
  document.body.replaceChildren(make("p", {}, "You are signed out."));
  location.replace(location.pathname);
}
