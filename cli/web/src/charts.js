// Bars and traffic graphs.

import { h } from "./dom.js";
import { bitrate, duration, number, si } from "./format.js";

/** @import { Rates } from "./types.js" */

/** How far back a graph goes, in milliseconds. */
const WINDOW = 120_000;
/** So that a sliver can be seen, in percent. */
const THINNEST = 0.6;

/**
 * A stacked bar with its legend. What the parts leave of `size` is empty.
 * @param {[string, number][]} parts
 * @param {number} size
 */
export function bar(parts, size) {
  let x = 0;
  const rectangles = parts.map(([, value], index) => {
    const width = value && Math.max((100 * value) / Math.max(size, 1), THINNEST);
    x += width;
    return h(`rect.series-${index}`, { x: `${x - width}%`, width: `${width}%`, height: "100%" });
  });
  const legend = parts.map(([name, value], index) =>
    h(`span.key.series-${index}`, {}, h("b", {}, number(value)), ` ${name}`),
  );
  return [h("svg.bar", { "aria-hidden": "true" }, rectangles), h("div.legend", {}, legend)];
}

/** @type {Map<string, { at: number, rates: Rates }[]>} */
const samples = new Map();

/**
 * Adds a sample to those of `key`, and draws them all: inbound above the middle, and outbound below.
 * @param {string} key
 * @param {Rates | null} rates Null until the plugin has read the counters twice.
 */
export function traffic(key, rates) {
  const now = Date.now();
  const kept = (samples.get(key) ?? []).filter(({ at }) => now - at < WINDOW);
  if (rates) kept.push({ at: now, rates });
  samples.set(key, kept);

  const span = Math.max(now - (kept[0]?.at ?? now), 1);
  const peak = Math.max(0, ...kept.flatMap(({ rates }) => [rates.bytesIn, rates.bytesOut]));
  const lines = /** @type {const} */ (["bytesIn", "bytesOut"]).map((field, index) => {
    const points = kept.map(
      (it) =>
        `${100 - (100 * (now - it.at)) / span} ${50 + ((index ? 48 : -48) * it.rates[field]) / (peak || 1)}`,
    );
    const line = points.length > 1 && `M${points.join("L")}`;
    return [
      h(`path.area.series-${index}`, { d: line && `${line}V50H0Z` }),
      h(`path.series-${index}`, { d: line }),
    ];
  });
  /** @type {(selector: string, name: string, value: string | null) => Element} */
  const figure = (selector, name, value) => h(selector, {}, `${name} `, h("b", {}, value ?? "…"));
  return h(
    "div.traffic",
    {},
    h(
      "div.legend",
      {},
      figure("span.key.series-0", "In", rates && bitrate(rates.bytesIn)),
      figure("span.key.series-1", "Out", rates && bitrate(rates.bytesOut)),
      figure("span", "Dropped", rates && si(rates.drops, "pps")),
    ),
    h("svg.graph", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, lines),
    h(
      "div.legend",
      {},
      kept.length > 1
        ? [h("span", {}, `${duration(span / 1000)} ago`), h("span.end", {}, `Peak ${bitrate(peak)}`)]
        : "Measuring…",
    ),
  );
}
