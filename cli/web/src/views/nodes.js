// The nodes' NAT maps: all nodes side by side, and one in full.

import { get } from "../api.js";
import { traffic } from "../charts.js";
import { h } from "../dom.js";
import { bitrate, count, number } from "../format.js";
import {
  addressLink,
  badge,
  card,
  choices,
  empty,
  facts,
  finding,
  heading,
  muted,
  nodeLink,
  pager,
  searchBar,
  table,
} from "../parts.js";
import { link } from "../route.js";

/** @import { Column, Line, NodeMap, Programmed, View } from "../types.js" */

/** @satisfies {Record<string, Column<Line>>} */
const COLUMNS = {
  address: { title: "Address", cell: (it) => addressLink(it.address) },
  backend: { title: "Backend", class: "mono", cell: (it) => it.kernel?.backend },
  workload: {
    title: "Workload",
    class: "wrap",
    cell: ({ workload, role }) => workload && [workload, " ", role !== "Active" && h("span.tag", {}, role)],
  },
  admits: { title: "Admits", class: "wrap", cell: ({ kernel }) => kernel && admits(kernel) },
  egress: { title: "Egress", class: "wrap", cell: (it) => it.kernel?.egress },
  in: { title: "In", class: "number rate", cell: (it) => it.perSecond && bitrate(it.perSecond.bytesIn) },
  out: { title: "Out", class: "number rate", cell: (it) => it.perSecond && bitrate(it.perSecond.bytesOut) },
  drops: {
    title: "Drops",
    class: "number",
    cell: ({ kernel }) => kernel && number(Object.values(kernel.counters.drops).reduce((a, b) => a + b, 0)),
  },
};

/** @param {Programmed} kernel */
const admits = ({ admits, sources }) =>
  `${admits}${sources === "anyone" ? "" : ` from ${sources}`}`.replaceAll(/, ?/g, ", ");

/** @type {View} */
export async function nodes(context) {
  const { all, nodes } = await get("nodes", context);
  const none =
    all > 0
      ? empty("No node matches", h("a", { href: link("nodes") }, `Show all ${count(all, "node")}`))
      : empty(
          "No nodes",
          "No agent has reported. Check them with ",
          h("code", {}, "kubectl mooring doctor"),
          ".",
        );
  return [
    heading("Nodes", h("span.muted", { role: "status" }, `${number(nodes.total)} of ${number(all)}`)),
    searchBar("Search by name"),
    nodes.total > 0 ? h("div.nodes", {}, nodes.rows.map(summary)) : h("div.card", {}, none),
    pager(nodes),
  ];
}

/** @param {NodeMap} it */
function summary(it) {
  const { address, in: inbound, out } = COLUMNS;
  /** @type {Column<Line>} */
  const backend = {
    title: "Leads to",
    class: "wrap",
    cell: (line) => [h("div.mono", {}, line.kernel?.backend), h("div.muted.small", {}, line.workload)],
  };
  const more = it.addresses - it.table.rows.length;
  return h(
    "section.card",
    { "aria-label": it.name },
    h(
      "div.head",
      {},
      h("h2", {}, nodeLink(it.name)),
      health(it),
      h("span.muted.end", {}, it.report && `${it.report.datapath} · `, count(it.addresses, "address")),
    ),
    graph(it),
    findings(it),
    it.addresses > 0 ? table(it.table.rows, [address, backend, inbound, out]) : unused(),
    more > 0 && h("a.more", { href: link("nodes", it.name) }, `${number(more)} more`),
  );
}

/** @type {View} */
export async function node(context) {
  const it = await get("node", context);
  const { report } = it;
  const nothing = it.addresses > 0 ? empty("No address matches", "Try another search.") : unused();
  const drawn = graph(it);
  const wrong = findings(it);
  return [
    heading(it.name, health(it)),
    facts([
      ["Addresses", report && `${number(it.addresses)} of ${number(report.maxAddresses)}`],
      ["Uplinks", report?.uplinks.join(", ")],
      ["Agent", report?.version],
      ["Datapath", report && [report.datapath, muted(` (${report.datapathReason})`)]],
    ]),
    wrong && card("Problems", null, wrong),
    drawn && card("Traffic", null, drawn),
    searchBar(
      "Search by address, CIDR, workload or backend",
      choices("sort", [
        ["", "By address"],
        ["traffic", "Busiest first"],
      ]),
    ),
    card(
      "NAT map",
      null,
      it.table.total > 0 ? table(it.table.rows, [...Object.values(COLUMNS), drift(it)]) : nothing,
    ),
    pager(it.table),
  ];
}

const unused = () => empty("No addresses", "No workload on this node has a public address.");

/** @param {NodeMap} it */
const graph = (it) => it.answers && it.addresses > 0 && traffic(it.name, it.perSecond);

/**
 * @param {NodeMap} node
 * @returns {Column<Line>}
 */
function drift({ answers }) {
  const none = answers ? "None" : "Unknown";
  return {
    title: "Drift",
    cell: ({ drift }) => (drift ? badge("broken", drift.reason ?? "Drift") : muted(none)),
  };
}

/** @param {NodeMap} node */
function health({ drifted, findings }) {
  if (findings.some((it) => it.reason === "AgentDown")) return badge("broken", "Agent down");
  if (drifted > 0) return badge("broken", `${count(drifted, "address")} drifted`);
  const problems = findings.filter((it) => it.state !== "Ok");
  if (problems.length === 0) return badge("ok", "No drift");
  return badge(
    problems.some((it) => it.state === "Broken") ? "broken" : "warning",
    count(problems.length, "problem"),
  );
}

/**
 * The node's own problems, and the drift of its first few lines.
 * @param {NodeMap} node
 */
function findings({ findings, table }) {
  const drifted = table.rows.flatMap((line) => line.drift ?? []).slice(0, 3);
  const wrong = [...findings.filter((it) => it.state !== "Ok"), ...drifted];
  return (
    wrong.length > 0 &&
    h(
      "ul.findings",
      {},
      wrong.map((it) => finding(it, it.subject)),
    )
  );
}
