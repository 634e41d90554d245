// Numbers, times and foreign text, as the commands print them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), UNITS.length - 1);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

export function number(value) {
  if (value === null) return "not finite";
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size >= 1e-2 && size < 1e9 ? value.toFixed(4) : value.toExponential(3);
}

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(1)} ms` : `${(seconds * 1e6).toFixed(1)} µs`;
}

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const percent = (share) => `${Math.round(share * 100)}%`;

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** Spells out control characters, and changes of the direction of writing. */
export function printable(text) {
  const spell = (letter) =>
    "\t\n".includes(letter) ? letter : `\\u{${letter.codePointAt(0).toString(16)}}`;
  return text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, spell);
}
