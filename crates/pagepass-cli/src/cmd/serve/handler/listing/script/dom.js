// The server joins these modules into one: see `SCRIPTS` in page.rs. So each import is on one line,
// and no two modules have a top-level name in common.

/**
 * An element of page.html. It is typed as an input, which has all that is used of the others.
 * @param {string} id
 */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * A new element. Strings among its children stay text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/** @param {Record<string, unknown>} shown Whether to show each id. */
export function reveal(shown) {
  for (const [id, isShown] of Object.entries(shown)) byId(id).hidden = !isShown;
}

/**
 * Sets an element's text only if it differs, since a screen reader repeats each change.
 * @param {string} id
 * @param {string} text
 */
export function write(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/**
 * Says something above the table, or with no text clears it.
 * @param {string} text
 */
export function notify(text, isFailure = false) {
  write("notice", text);
  byId("notice").classList.toggle("failed", isFailure);
  if (isFailure) byId("notice").scrollIntoView({ block: "nearest" });
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Runs `action` at each click, and shows why it failed.
 * @param {string} id
 * @param {() => unknown} action
 */
export function onClick(id, action) {
  byId(id).addEventListener("click", async () => {
    notify("");
    try {
      await action();
    } catch (error) {
      notify(messageOf(error), true);
    }
  });
}
