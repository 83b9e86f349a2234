// Sending one file or empty folder: asking where it stands, settling a conflict, and resuming.

import { ask, labelled } from "./dialog.js";
import { make } from "./dom.js";
import { folder } from "./folder.js";
import { sizeText } from "./format.js";
import { Refusal, address, ownHeaders, request, signedIn } from "./server.js";

/**
 * @typedef {object} Transfer
 * @property {string} path Relative to this folder.
 * @property {File | null} file None for an empty folder.
 * @property {"waiting" | "sending" | "done" | "skipped" | "failed" | "cancelled"} stage
 * @property {number} sent The bytes that need not be sent again.
 * @property {string} note Why it failed, or what it waits for.
 * @property {string | null} replaces The ETag of the file that the user agreed to replace.
 * @property {number} copy Above 1, the number that keeps it apart from a file of its name.
 */

/** A file below this size is simply sent again, which spares the server a file for its parts. */
const RESUMABLE_FROM = 1 << 20;
/** The pauses between tries that get no further, in seconds. They outlast the server's wait for a dead connection. */
const PAUSES = [0.5, 1, 2, 4, 8, 16, 32];
const SAMPLE = 1 << 16;

/** The bytes that have left, for the speed. */
export const traffic = { bytes: 0 };
/** The answer for all conflicts, until the queue is empty. */
export const conflicts = { answer: "", asking: Promise.resolve("") };

/** @param {Transfer} transfer */
export function pathOf({ path, copy }) {
  return copy > 1 ? path.replace(/(?<=[^/])(?:(?:\.tar)?\.[^./]*)?$/, (ending) => ` (${copy})${ending}`) : path;
}

/** Whether this page is a link's, for one file under a name that is given. */
export const takesOneFile = () => !location.pathname.endsWith("/");

/** @param {Transfer} transfer */
const urlOf = (transfer) => (takesOneFile() ? location.pathname : pathOf(transfer).split("/").map(encodeURIComponent).join("/"));

/**
 * Names this version of a file, so that the server joins no parts of another.
 * @param {File} file
 */
async function versionOf(file) {
  const starts = [0, Math.floor(file.size / 2), Math.max(file.size - SAMPLE, 0)];
  const sample = await new Blob(starts.map((start) => file.slice(start, start + SAMPLE))).arrayBuffer().catch(() => {
    throw new Error("The file has changed or cannot be read. Choose it again.");
  });
  const hash = new Uint8Array(sample).reduce((sum, byte) => Math.imul(sum ^ byte, 16777619), 0);
  return `upload=${file.lastModified}-${hash >>> 0}`;
}

/**
 * @param {string} path
 * @param {boolean} hasCompany Whether other files are in the queue.
 * @param {AbortSignal} signal
 */
function settleConflict(path, hasCompany, signal) {
  const question = async () => {
    if (conflicts.answer || signal.aborted) return conflicts.answer;
    const all = make("input", { type: "checkbox" });
    const body = hasCompany ? [labelled("Do the same for all others", all)] : [];
    const choices = takesOneFile() ? ["Skip", "Replace"] : ["Skip", "Keep both", "Replace"];
    const answer = await ask({ title: `${path} is already there`, body, choices, dismissal: "Cancel upload" });
    if (all.checked || !answer) conflicts.answer = answer || "Cancel";
    return answer;
  };
  return (conflicts.asking = conflicts.asking.then(question));
}

/**
 * Sends a PUT. `fetch` cannot report an upload's progress.
 * @param {Transfer} transfer
 * @param {string} url
 * @param {Blob} body
 * @param {Record<string, string>} headers
 * @param {AbortSignal} signal
 */
function put(transfer, url, body, headers, signal) {
  const [call, start] = [new XMLHttpRequest(), transfer.sent];
  const abort = () => call.abort();
  call.open("PUT", url);
  for (const [name, value] of Object.entries({ ...ownHeaders(), ...headers })) call.setRequestHeader(name, value);
  call.upload.onprogress = ({ loaded }) => {
    traffic.bytes += Math.max(start + loaded - transfer.sent, 0);
    transfer.sent = start + loaded;
  };
  signal.throwIfAborted();
  signal.addEventListener("abort", abort);
  return new Promise((resolve, reject) => {
    call.onloadend = () => {
      signal.removeEventListener("abort", abort);
      if ([201, 204].includes(call.status)) resolve(undefined);
      else reject(new Refusal(call.status, call.responseText));
    };
    call.send(body);
  });
}

/**
 * One try. It first asks where the upload stands, so that nothing is sent only to be refused.
 * @param {Transfer} transfer
 * @param {File} file
 * @param {boolean} hasCompany
 * @param {AbortSignal} signal
 * @param {(offset: number) => void} onOffset
 * @returns {Promise<Transfer["stage"]>}
 */
async function attempt(transfer, file, hasCompany, signal, onOffset) {
  const version = await versionOf(file);
  const isResumable = file.size >= RESUMABLE_FROM;
  for (;;) {
    const url = address(urlOf(transfer), isResumable ? version : "");
    const { headers } = await request("PUT", url, { "Content-Range": `bytes */${file.size}` }, signal);
    const existing = headers.get("ETag");
    if (existing && existing !== transfer.replaces) {
      const answer = await settleConflict(pathOf(transfer), hasCompany, signal);
      if (answer === "Replace") transfer.replaces = existing;
      else if (answer === "Keep both") transfer.copy += 1;
      else return answer === "Skip" ? "skipped" : "cancelled";
      continue;
    }
    // The server may hold every byte and not have named the file yet. A part cannot be empty.
    const offset = Math.max(Math.min(Number(headers.get("Upload-Offset")), file.size - 1), 0);
    onOffset(offset);
    Object.assign(transfer, { sent: offset, note: "" });
    /** @type {Record<string, string>} */
    const conditions = existing ? { "If-Match": existing } : { "If-None-Match": "*" };
    if (isResumable) conditions["Content-Range"] = `bytes ${offset}-${file.size - 1}/${file.size}`;
    await put(transfer, url, file.slice(offset), conditions, signal);
    return "done";
  }
}

/**
 * @param {number} seconds
 * @param {AbortSignal} signal Ends it early.
 */
function pause(seconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, seconds * 1000);
    signal.addEventListener("abort", resolve, { once: true });
  });
}

/**
 * Tries until it has an outcome, and throws why it failed.
 * @param {Transfer} transfer
 * @param {boolean} hasCompany
 * @param {AbortSignal} signal
 * @returns {Promise<Transfer["stage"]>}
 */
export async function send(transfer, hasCompany, signal) {
  const [{ file }, { maxUpload, isDropBox }] = [transfer, folder.state];
  if (!file) {
    await signedIn(() => request("MKCOL", address(urlOf(transfer)), {}, signal)).catch((error) => {
      if (error.status !== 405) throw error;
    });
    return "done";
  } else if (maxUpload !== null && file.size > maxUpload) {
    throw new Error(`Too large: it has ${sizeText(file.size)}, and the limit is ${sizeText(maxUpload)}.`);
  }
  let [tries, furthest] = [0, 0];
  const onOffset = (/** @type {number} */ offset) => {
    if (offset > furthest) [tries, furthest] = [0, offset];
  };
  for (;;) {
    try {
      return await signedIn(() => attempt(transfer, file, hasCompany, signal, onOffset));
    } catch (error) {
      if (!(error instanceof Refusal) || signal.aborted) throw error;
      // A link to a folder replaces nothing. Otherwise 412 means that another writer came between.
      if (error.status === 412 && isDropBox && !takesOneFile()) {
        transfer.copy += 1;
        continue;
      }
      const mayPass = [0, 408, 412, 429, 502, 503, 504].includes(error.status) || /try again/.test(error.message);
      if (!mayPass || tries === PAUSES.length) throw error;
      transfer.note = "Interrupted. Trying again…";
      await pause(PAUSES[tries++], signal);
    }
  }
}
