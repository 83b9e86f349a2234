// Numbers and names for people.

/** @param {number} count */
export const grouped = (count) => count.toLocaleString("en");

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * As the server writes it.
 * @param {number} bytes
 */
export function sizeText(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return `${Math.round((bytes / 1024 ** power) * 10) / 10} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

/** @param {number} seconds */
export function durationText(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 60) return `${Math.ceil(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const dayFormat = new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short", year: "numeric" });
export const timeFormat = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit" });

/**
 * A name without its letter case, accents and Unicode form. Lower case would leave ß and σ apart from ss and ς.
 * @param {string} name
 */
export function fold(name) {
  const plain = /[^ -~]/.test(name) ? name.normalize("NFKD").replace(/[\u0300-\u036f]/g, "") : name;
  return plain.toUpperCase();
}
