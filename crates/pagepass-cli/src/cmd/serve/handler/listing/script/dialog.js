// Questions, one at a time.

import { make, messageOf } from "./dom.js";

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {(Node | string)[]} [body]
 * @property {string[]} choices Enter gives the first.
 * @property {string} [dismissal] The button that gives no answer, as Escape does.
 * @property {(choice: string) => Promise<unknown>} [act] If it fails, the question stays and says why.
 */

/**
 * The choice, or "" for none.
 * @param {Question} question
 * @returns {Promise<string>}
 */
export function ask({ title, body = [], choices, dismissal = "Cancel", act }) {
  const fault = make("p", { role: "alert" });
  const buttons = choices.map((choice, at) => make("button", { value: choice, className: at ? "" : "main" }, choice));
  const cancel = make("button", { type: "button", onclick: () => dialog.close() }, dismissal);
  const form = make("form", {}, make("h2", {}, title), ...body, fault, make("menu", {}, ...buttons, cancel));
  const dialog = make("dialog", { ariaLabel: title }, form);
  let isActing = false;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isActing) return;
    const choice = /** @type {HTMLButtonElement} */ (event.submitter ?? buttons[0]).value;
    [isActing, fault.textContent] = [true, ""];
    try {
      await act?.(choice);
      dialog.close(choice);
    } catch (error) {
      fault.textContent = messageOf(error);
      [...form.querySelectorAll("input")].at(-1)?.select();
    }
    isActing = false;
  });
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue);
    });
  });
}

/**
 * @param {string} text
 * @param {HTMLElement} control
 */
export const labelled = (text, control) => make("label", {}, text, control);
