// The uploads as a whole: a few at a time, with one summary.

import { byId, make, messageOf, notify, onClick, reveal, write } from "./dom.js";
import { counted, durationText, grouped, sizeText } from "./format.js";
import { Refusal, refresh } from "./server.js";
import { conflicts, pathOf, send, traffic } from "./transfer.js";

/** @typedef {import("./transfer.js").Transfer} Transfer */

/** Browsers open six connections to a server, and the page needs some too. */
const AT_ONCE = 4;
/** Of the failures. The summary counts them all. */
const MOST_LISTED = 200;
const SPEED_WINDOW_MS = 5000;

/** @type {Transfer[]} */
let transfers = [];
/** None before this one is waiting. */
let nextWaiting = 0;
let running = 0;
let stopper = new AbortController();
/** @type {{at: number, bytes: number}[]} */
let samples = [];
let ticker = 0;

/** @param {{path: string, file: File | null}[]} items */
export function enqueue(items) {
  for (const item of items) transfers.push({ ...item, stage: "waiting", sent: 0, note: "", replaces: null, copy: 1 });
  proceed();
}

function proceed() {
  for (; running < AT_ONCE && nextWaiting < transfers.length; nextWaiting += 1) {
    if (transfers[nextWaiting].stage === "waiting") void run(transfers[nextWaiting]);
  }
  if (running > 0 && !ticker) {
    ticker = window.setInterval(showUploads, 250);
    showUploads();
  } else if (running === 0 && ticker) {
    clearInterval(ticker);
    [ticker, samples, conflicts.answer] = [0, [], ""];
    showUploads();
    if (transfers.some(({ stage }) => stage === "done")) refresh().catch((error) => notify(messageOf(error), true));
  }
}

/** @param {Transfer} transfer */
async function run(transfer) {
  const { signal } = stopper;
  running += 1;
  transfer.stage = "sending";
  try {
    transfer.stage = await send(transfer, running > 1 || nextWaiting + 1 < transfers.length, signal);
  } catch (error) {
    const isDeclined = error instanceof Refusal && error.status === 401;
    Object.assign(transfer, { stage: signal.aborted || isDeclined ? "cancelled" : "failed", note: messageOf(error) });
  }
  // The user has closed a question, which every other file would ask again.
  if (transfer.stage === "cancelled" && !signal.aborted) cancelAll();
  running -= 1;
  proceed();
}

function cancelAll() {
  for (const transfer of transfers) if (transfer.stage === "waiting") transfer.stage = "cancelled";
  stopper.abort();
  stopper = new AbortController();
}

function retryAll() {
  for (const transfer of transfers) {
    if (["failed", "cancelled"].includes(transfer.stage)) Object.assign(transfer, { stage: "waiting", note: "" });
  }
  nextWaiting = 0;
  proceed();
}

/** In bytes a second, over the last few. */
function speed() {
  const at = performance.now();
  samples = [...samples.filter((sample) => at - sample.at < SPEED_WINDOW_MS), { at, bytes: traffic.bytes }];
  return ((traffic.bytes - samples[0].bytes) * 1000) / Math.max(at - samples[0].at, 1);
}

/** @param {Transfer} transfer */
function transferRow(transfer) {
  const { stage, note, sent, file } = transfer;
  const state = stage === "failed" ? `Failed: ${note}` : note || `${Math.floor((100 * sent) / (file?.size || 1))}%`;
  return make("li", { className: stage }, make("b", {}, pathOf(transfer)), make("span", {}, state));
}

function showUploads() {
  const tally = { waiting: 0, sending: 0, done: 0, skipped: 0, failed: 0, cancelled: 0 };
  let [total, sent] = [0, 0];
  for (const transfer of transfers) {
    const [{ stage }, size] = [transfer, transfer.file?.size ?? 0];
    tally[stage] += 1;
    if (stage !== "skipped") total += size;
    if (stage === "failed" || stage === "cancelled") total -= running ? size : 0;
    else if (stage !== "skipped") sent += stage === "done" ? size : transfer.sent;
  }
  const others = Object.entries(tally).slice(3).filter(([, count]) => count > 0);
  const main = running ? `Uploading ${counted(transfers.length, "item")}` : `${grouped(tally.done)} of ${grouped(transfers.length)} uploaded`;
  write("summary", [main, ...others.map(([stage, count]) => `${grouped(count)} ${stage}`)].join(", "));
  const rate = running ? speed() : 0;
  const pace = rate >= 1 ? [`${sizeText(rate)}/s`, `${durationText((total - sent) / rate)} left`] : [];
  write("totals", [...(running ? [`${grouped(tally.done)} done`] : []), `${sizeText(sent)} of ${sizeText(total)}`, ...pace].join(" · "));
  byId("progress").setAttribute("value", String(total ? sent / total : 0));
  const listed = (/** @type {string} */ wanted) => transfers.filter(({ stage }) => stage === wanted).slice(0, MOST_LISTED);
  byId("transfers").replaceChildren(...[...listed("sending"), ...listed("failed")].map(transferRow));
  reveal({ uploads: transfers.length, progress: running, cancel: running, retry: tally.failed + tally.cancelled, clear: !running });
}

export function startQueue() {
  onClick("cancel", cancelAll);
  onClick("retry", retryAll);
  onClick("clear", () => {
    [transfers, nextWaiting] = [[], 0];
    showUploads();
    byId("upload").focus();
  });
  window.addEventListener("beforeunload", (event) => {
    if (running > 0) event.preventDefault();
  });
}
