// The totals, how full each class is, and what needs attention.

import { get } from "../api.js";
import { bar } from "../charts.js";
import { h } from "../dom.js";
import { count, number } from "../format.js";
import { age, badge, card, empty, finding, heading, muted, nodeLink } from "../parts.js";
import { link, rowLink } from "../route.js";

/** @import { Allowance, Child, Overview, Usage, View } from "../types.js" */

/** @type {View} */
export async function overview(context) {
  const data = await get("overview", context);
  if (data.isPreview) {
    const meanwhile = [
      "You can already look up ",
      h("a", { href: link("addresses") }, "an address"),
      " or ",
      h("a", { href: link("nodes") }, "a node"),
      ".",
    ];
    return [
      heading("Overview"),
      h(
        "div.loading",
        { role: "status", "data-waiting": "" },
        h("p", {}, "Counting the cluster's addresses. ", meanwhile),
      ),
    ];
  }
  const { tenant } = context.session;
  const { attached = 0, reserved = 0, failing = 0 } = data.counts;
  const classes = tenant ? data.allowances.map(allowance) : data.classes.map(usage);
  const none = tenant
    ? empty("No classes", `Namespace ${tenant} may use no class. Ask an admin for an allowance.`)
    : empty("No classes", "Make an IPAddressClass to give tenants addresses.");
  return [
    heading("Overview", age(data.readAt)),
    h(
      "div.tiles",
      {},
      tile("Attached", attached, link("addresses", "", { state: "attached" })),
      tile("Reserved", reserved, link("addresses", "", { state: "reserved" })),
      tile("Not working", failing, link("addresses", "", { state: "failing" }), failing > 0),
      !tenant && tile("Nodes", data.nodes, link("nodes")),
    ),
    card("Classes", null, classes.length > 0 ? h("ul.classes", {}, classes) : none),
    attention(data, !tenant),
  ];
}

/** @type {(title: string, value: number, href: string, isBad?: boolean) => Child} */
const tile = (title, value, href, isBad) =>
  h("a.card.tile", { href, class: isBad && "broken" }, muted(title), h("b", {}, number(value)));

/**
 * @param {Usage | Allowance} of
 * @param {{ notes: Child, detail: string, parts: [string, number][], size: number | null, free: number | null }} shown
 */
function classRow(of, { notes, detail, parts, size, free }) {
  const used = parts.reduce((sum, [, value]) => sum + value, 0);
  const name = h("a", { href: link("addresses", "", { class: of.class }) }, h("b", {}, of.class));
  const tags = [of.isDefault && "default", of.delivery?.toLowerCase()].map(
    (it) => it && h("span.tag", {}, it),
  );
  const isTight = !!size && free !== null && free <= size / 10;
  const left = free === null ? muted("No known limit") : [h("b", {}, number(free)), " free"];
  return h(
    "li",
    {},
    h("div", {}, h("div.name", {}, name, tags, notes), h("div.muted.small", {}, detail)),
    h("div", {}, bar(parts, size ?? Number.POSITIVE_INFINITY)),
    h(
      "div.number",
      {},
      h("div", {}, isTight && badge("warning", free ? "Nearly full" : "Full"), " ", left),
      h("div.muted.small", {}, size && size < 2 ** 32 ? `of ${number(size)}` : `${number(used)} in use`),
    ),
  );
}

/** @param {Usage} it */
function usage(it) {
  return classRow(it, {
    notes: [
      it.status !== "Accepted" && badge("broken", it.status),
      it.waiting > 0 && badge("warning", `${number(it.waiting)} waiting`),
    ],
    detail: `${it.family} · ${it.ranges.join(", ") || "ranges unknown"}`,
    parts: [
      ["attached", it.attached],
      ["idle", it.idle],
      ["released", it.released],
    ],
    size: it.size,
    free: it.free,
  });
}

/** @param {Allowance} it */
function allowance(it) {
  const size = it.maxAddresses ?? null;
  return classRow(it, {
    notes: null,
    detail: size === null ? "Any number allowed" : `${count(size, "address")} allowed`,
    parts: [
      ["held", it.held],
      ["resting", it.restingCount],
    ],
    size,
    // The namespace's next claims take its resting addresses again.
    free: size === null ? null : Math.max(size - it.held, 0),
  });
}

/**
 * @param {Overview} data
 * @param {boolean} isAdmin
 */
function attention({ failing, problems }, isAdmin) {
  const items = [
    ...problems.rows.map((problem) => finding(problem, nodeLink(problem.subject))),
    ...failing.rows.map((row) =>
      finding(
        { subject: row.name, state: "Broken", reason: row.status, message: row.message ?? "" },
        h("a", { href: rowLink(row) }, `${row.namespace}/${row.name}`),
      ),
    ),
  ];
  const more = [
    problems.total > problems.size &&
      h("a", { href: link("nodes") }, `${count(problems.total, "problem")} of nodes`),
    " ",
    failing.total > failing.size &&
      h("a", { href: link("addresses", "", { state: "failing" }) }, `All ${count(failing.total, "address")}`),
  ];
  const allWell = empty(
    "Nothing is reported",
    "Addresses that do not work are listed here.",
    isAdmin && [" Drift and agents that are down show under ", h("a", { href: link("nodes") }, "Nodes"), "."],
  );
  return card("Needs attention", more, items.length > 0 ? h("ul.findings.wide", {}, items) : allWell);
}
