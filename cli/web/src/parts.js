// What several views are made of.

import { h } from "./dom.js";
import { duration, number } from "./format.js";
import { changed, currentRoute, link } from "./route.js";

/** @import { Child, Column, Finding, Page, Row, Tone } from "./types.js" */

/** @type {Record<Row["state"] | Finding["state"], Tone>} */
export const TONES = {
  attached: "ok",
  reserved: "idle",
  failing: "broken",
  Ok: "ok",
  Warning: "warning",
  Broken: "broken",
};

/**
 * An address that is only reserved ends its chain early, but nothing is wrong with it.
 * @param {Finding} finding
 */
export const tone = ({ state, reason }) => (reason === "Idle" ? "idle" : TONES[state]);

/** A large cluster is read less often. From this age on, the page says so. */
const STALE_SECONDS = 10;

/**
 * @param {Tone} tone
 * @param {string} text
 */
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);

/** @param {Child} text */
export const muted = (text) => h("span.muted", {}, text);

/**
 * The plugin's messages start in lower case, have no full stop, and put commands in backticks.
 * @param {string} message
 */
export function sentence(message) {
  const parts = `${message.charAt(0).toUpperCase()}${message.slice(1)}.`.split("`");
  return parts.map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** @param {string} address */
export const addressLink = (address) => h("a.mono", { href: link("addresses", address) }, address);

/** @param {string} namespace */
export const namespaceLink = (namespace) => h("a", { href: link("addresses", "", { namespace }) }, namespace);

/** @param {string} node */
export const nodeLink = (node) => h("a", { href: link("nodes", node) }, node);

/**
 * @param {Child} title
 * @param {Child[]} beside
 */
export const heading = (title, ...beside) => h("div.heading", {}, h("h1", {}, title), beside);

/** @param {string} readAt */
export function age(readAt) {
  const seconds = (Date.now() - Date.parse(readAt)) / 1000;
  return seconds > STALE_SECONDS && h("span.muted.end", {}, `As of ${duration(seconds)} ago`);
}

/**
 * @param {string} title
 * @param {Child} beside
 * @param {Child[]} content
 */
export function card(title, beside, ...content) {
  const head = h("div.head", {}, h("h2", {}, title), h("div.end", {}, beside));
  return h("section.card", { "aria-label": title }, head, content);
}

/**
 * Stands where there is nothing to show, and says why.
 * @param {string} title
 * @param {Child[]} advice
 */
export const empty = (title, ...advice) => h("div.empty", {}, h("strong", {}, title), h("p", {}, advice));

/** @param {[string, Child][]} pairs Those without a value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  const items = known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return known.length > 0 && h("dl.facts", {}, items);
}

/**
 * @param {Finding} finding
 * @param {Child} subject
 */
export function finding(finding, subject) {
  const { state, reason, message, fix } = finding;
  return h(
    `li.finding.${tone(finding)}`,
    {},
    h("span.mark", { role: "img", "aria-label": state }),
    h("span.subject", {}, subject),
    h(
      "span",
      {},
      reason && h("strong", {}, `${reason}: `),
      message,
      fix && h("span.fix", {}, h("strong", {}, "Fix: "), fix),
    ),
  );
}

/**
 * @template T
 * @param {T[]} rows
 * @param {Column<T>[]} columns
 */
export function table(rows, columns) {
  /** @param {T} row */
  const cells = (row) => columns.map((it) => h("td", { class: it.class }, it.cell(row) || muted("–")));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  const head = h("thead", {}, h("tr", {}, columns.map(columnHead)));
  return h("div.scroll", {}, h("table", {}, head, h("tbody", {}, body)));
}

/** @param {Omit<Column<never>, "cell">} column */
function columnHead({ title, sort, class: className }) {
  if (!sort) return h("th", { scope: "col", class: className }, title);
  const { params } = currentRoute();
  const order = (params.sort ?? "address") === sort && (params.order ?? "ascending");
  const href = changed({ sort, order: order === "ascending" ? "descending" : "" });
  return h("th", { scope: "col", class: className, "aria-sort": order }, h("a", { href }, title));
}

/** @param {Page<unknown>} page */
export function pager({ rows, total, page, size }) {
  const first = (page - 1) * size;
  /** @type {(text: string, to: number, exists: boolean) => Child} */
  const step = (text, to, exists) => h("a.button", { href: exists && changed({ page: String(to) }) }, text);
  return (
    total > size &&
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      muted(`${number(first + 1)}–${number(first + rows.length)} of ${number(total)}`),
      step("Previous", page - 1, page > 1),
      step("Next", page + 1, first + size < total),
    )
  );
}

/**
 * A form whose fields go into the link as they change.
 * @param {string} label
 * @param {Child[]} others
 */
export function searchBar(label, ...others) {
  const value = currentRoute().params.q ?? "";
  const typed = { autocomplete: "off", spellcheck: "false", maxlength: 500 };
  const box = h("input", {
    type: "search",
    name: "q",
    value,
    placeholder: label,
    "aria-label": label,
    ...typed,
  });
  return h("form.toolbar", { role: "search" }, box, others);
}

/**
 * A text field for a parameter, in a form that is submitted.
 * @param {string} name
 * @param {string} label
 * @param {string} placeholder
 */
export function field(name, label, placeholder) {
  const value = currentRoute().params[name] ?? "";
  return h("label", {}, label, h("input", { name, placeholder, value, autocomplete: "off", maxlength: 100 }));
}

/**
 * Links that each set one parameter. The first is the default.
 * @param {string} name
 * @param {[string, Child][]} options
 */
export function choices(name, options) {
  const chosen = currentRoute().params[name]?.toLowerCase() ?? "";
  const links = options.map(([value, text]) =>
    h("a", { href: changed({ [name]: value }), "aria-current": value === chosen && "true" }, text),
  );
  return h("span.choices", { role: "group", "aria-label": name }, links);
}
