// Numbers and times, in words.

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const PREFIXES = ["", "k", "M", "G", "T", "P"];

/**
 * An IPv6 range has more addresses than are worth counting.
 * @param {number} value
 */
export const number = (value) => (value >= 2 ** 32 ? "plenty" : whole.format(value));

/**
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${whole.format(value)} ${noun}${value === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
}

/**
 * With an SI prefix, such as `1.25 MB`.
 * @param {number} value
 * @param {string} unit
 */
export function si(value, unit) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), PREFIXES.length - 1);
  return `${rounded.format(value / 1000 ** power)} ${PREFIXES[power]}${unit}`;
}

/** @param {number} bytesPerSecond */
export const bitrate = (bytesPerSecond) => si(8 * bytesPerSecond, "bit/s");

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds >= 2 * 86_400) return `${Math.round(seconds / 86_400)} d`;
  if (seconds >= 2 * 3600) return `${Math.round(seconds / 3600)} h`;
  return seconds >= 120 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds)} s`;
}
