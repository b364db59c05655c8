// The table of addresses. The plugin searches, sorts and pages it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count, number } from "../format.js";
import {
  addressLink,
  age,
  badge,
  choices,
  empty,
  heading,
  muted,
  nodeLink,
  pager,
  searchBar,
  TONES,
  table,
} from "../parts.js";
import { changed, link, rowLink } from "../route.js";

/** @import { Addresses, Child, Column, Context, Row, View } from "../types.js" */

/** @type {View} */
export async function addresses(context) {
  const data = await get("addresses", context);
  const { params, session } = context;
  const { attached = 0, reserved = 0, failing = 0 } = data.counts;
  /** @type {(text: string, value: number) => Child} */
  const counted = (text, value) => [`${text} `, muted(number(value))];
  const chosen = params.class?.trim().toLowerCase() ?? "";
  const options = [...new Set(["", ...data.classes, chosen])].map((value) =>
    h("option", { value, selected: value === chosen }, value || "All classes"),
  );
  return [
    heading(
      "Addresses",
      h(
        "span.muted",
        { role: "status" },
        `${number(data.table.total)} ${data.isPreview ? "so far" : `of ${number(data.all)}`}`,
      ),
      age(data.readAt),
    ),
    data.isPreview &&
      h(
        "p.notice",
        { "data-waiting": "" },
        "The cluster is still being read, so these are only a few rows. A search for a whole address works already.",
      ),
    searchBar(
      "Search by address, CIDR, hostname, name or node",
      h("select", { name: "class", "aria-label": "Class" }, options),
      params.namespace &&
        h(
          "a.button",
          { href: changed({ namespace: "" }), title: "Show all namespaces" },
          `${params.namespace} ×`,
        ),
      choices("state", [
        ["", counted("All", attached + reserved + failing)],
        ["attached", counted("Attached", attached)],
        ["reserved", counted("Reserved", reserved)],
        ["failing", counted("Not working", failing)],
      ]),
    ),
    h(
      "div.card",
      {},
      data.table.total > 0 ? table(data.table.rows, columns(!session.tenant)) : nothing(data, context),
    ),
    pager(data.table),
  ];
}

/**
 * @param {boolean} isAdmin
 * @returns {Column<Row>[]}
 */
function columns(isAdmin) {
  /** @param {Row} row */
  const address = (row) => {
    if (row.hostname) return h("a.mono", { href: rowLink(row) }, row.hostname);
    return row.addresses.length > 0
      ? row.addresses.map((it) => h("div", {}, addressLink(it)))
      : muted("None yet");
  };
  /** @param {Row} row */
  const name = (row) => h("a.plain", { href: rowLink(row) }, isAdmin && muted(`${row.namespace}/`), row.name);
  return [
    { title: "Address", sort: "address", cell: address },
    { title: "Name", sort: "name", cell: name },
    { title: "Status", sort: "status", cell: (row) => badge(TONES[row.state], row.status) },
    { title: "Attached to", sort: "target", class: "wrap", cell: (row) => row.attachedTo },
    { title: "Admits", class: "wrap", cell: (row) => row.admits?.replaceAll(",", ", ") },
    { title: "Class", sort: "class", cell: (row) => row.class },
    { title: "Node", sort: "node", cell: ({ node }) => (node && isAdmin ? nodeLink(node) : node) },
  ];
}

/**
 * @param {Addresses} data
 * @param {Context} context
 */
function nothing({ all, asked, isPreview }, { session }) {
  if (isPreview) return empty("Nothing found yet", "This updates by itself.");
  if (all === 0 && !asked) {
    return empty("No addresses yet", "Reserve one with ", h("code", {}, "kubectl mooring reserve NAME"), ".");
  }
  return empty(
    "No address matches",
    asked && !session.tenant && ["See what is known of ", addressLink(asked), ". "],
    h("a", { href: link("addresses") }, `Show all ${count(all, "address")}`),
  );
}
