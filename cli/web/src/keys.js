// The keyboard's shortcuts. All that they do can also be done with Tab and Enter.

import { byId } from "./dom.js";
import { link } from "./route.js";

/**
 * @param {string} selector
 * @returns {HTMLElement[]}
 */
const all = (selector) => [...document.querySelectorAll(selector)].filter((it) => it instanceof HTMLElement);

/** @param {number} by */
function moveAmongRows(by) {
  const rows = all("main tbody tr").filter((row) => row.querySelector("a"));
  const present = rows.findIndex((row) => row.contains(document.activeElement));
  rows[Math.max(present + by, 0)]?.querySelector("a")?.focus();
}

function search() {
  const [box] = all("input[type=search]");
  if (box) box.focus();
  else location.hash = link("addresses");
}

/** @type {Record<string, () => void>} */
const SHORTCUTS = {
  "/": search,
  j: () => moveAmongRows(1),
  k: () => moveAmongRows(-1),
  p: () => byId("live").click(),
  1: () => all("#tabs a")[0]?.click(),
  2: () => all("#tabs a")[1]?.click(),
  3: () => all("#tabs a")[2]?.click(),
};

/** @param {KeyboardEvent} event */
export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || !(event.target instanceof Element)) return;
  const leavesSearch = event.key === "ArrowDown" && event.target.matches("input[type=search]");
  if (event.target.matches("input, select") && !leavesSearch) return;
  const act = SHORTCUTS[leavesSearch ? "j" : event.key];
  if (!act) return;
  event.preventDefault();
  act();
}
