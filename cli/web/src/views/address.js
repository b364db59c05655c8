// One address: its chain, its traffic, its drops and its flows.

import { get } from "../api.js";
import { addressChain, verdict } from "../chain.js";
import { traffic } from "../charts.js";
import { h } from "../dom.js";
import { count, duration, si } from "../format.js";
import {
  addressLink,
  badge,
  card,
  empty,
  facts,
  field,
  finding,
  heading,
  muted,
  namespaceLink,
  nodeLink,
  sentence,
  TONES,
  table,
} from "../parts.js";
import { history } from "./history.js";
import { hostname } from "./hostname.js";

/** @import { Address, Context, Live, Paths, View } from "../types.js" */

/** @type {View} */
export async function address(context) {
  const data = await get("address", context);
  const { row, findings, live } = data;
  if (row?.hostname) return hostname(row, findings, context);
  const { tenant } = context.session;
  const node = data.node ?? row?.node ?? null;
  const others = row?.addresses.filter((it) => it !== data.address) ?? [];
  const links = findings.map((it) => finding(it, it.subject));
  return [
    heading(
      data.address ? h("span.mono", {}, data.address) : (row?.name ?? context.name),
      row && badge(TONES[row.state], row.status),
    ),
    facts([
      ["Name", row?.name],
      ["Namespace", row && namespaceLink(row.namespace)],
      ["Attached to", row?.attachedTo],
      ["Class", row?.class],
      ["Node", node && (tenant ? node : nodeLink(node))],
      ["Backend", live && h("span.mono", {}, live.kernel.backend)],
      ["Egress", live?.kernel.egress],
      ["Paired with", others.length > 0 && others.map(addressLink)],
    ]),
    card(
      "From claim to kernel",
      verdict(findings),
      addressChain(findings, tenant ? "tenant" : "admin", node),
    ),
    h(
      "div.columns",
      {},
      card(
        "Links",
        null,
        h("ul.findings", {}, links),
        findings.some((it) => it.subject === "Filter") && connectionForm(),
      ),
      h("div.stack", {}, live ? [volume(data, live), drops(live)] : noTraffic(context)),
    ),
    live && flows(live),
    !tenant && data.address && (await history(data.address, context)),
  ];
}

function connectionForm() {
  return h(
    "form.inline.connection",
    { "aria-label": "Check a connection against the filter" },
    field("client", "Client", "e.g. 192.0.2.9"),
    field("port", "Port", "e.g. 443 or udp/53"),
    h("button", {}, "Check the filter"),
  );
}

/** @param {Context} context */
function noTraffic({ session }) {
  const why = session.tenant
    ? "Counters and flows are read from the node, which only an admin may do."
    : "No node's kernel could be read for this address. The links say why.";
  return card("Traffic", null, empty("No traffic to show", why));
}

/**
 * @param {Address} data
 * @param {Live} live
 */
function volume({ address, node }, { kernel, perSecond }) {
  /** @param {Paths} paths */
  const total = (paths) => {
    /** @param {"bytes" | "packets"} field */
    const sum = (field) => Object.values(paths).reduce((sum, path) => sum + path[field], 0);
    return `${si(sum("bytes"), "B")} in ${count(sum("packets"), "packet")}`;
  };
  const totals = facts([
    ["Received on this node", total(kernel.counters.in)],
    ["Sent from this node", total(kernel.counters.out)],
  ]);
  return card("Traffic", null, traffic(`${node} ${address}`, perSecond), totals);
}

/** @param {Live} live */
function drops({ kernel }) {
  const reasons = Object.entries(kernel.counters.drops).sort(([, a], [, b]) => b - a);
  const listed = table(reasons, [
    { title: "Reason", cell: ([reason]) => reason },
    { title: "Dropped", class: "number", cell: ([, packets]) => count(packets, "packet") },
  ]);
  return card(
    "Drops",
    null,
    reasons.length > 0 ? listed : empty("No drops", "This node has dropped none of its packets."),
  );
}

/** @param {Live} live */
function flows({ flows, maxFlows, flowsFailure }) {
  if (flowsFailure)
    return card("Flows", null, empty("Cannot list the flows", sentence(flowsFailure.message)));
  if (flows.length === 0) return card("Flows", null, empty("No flows", "No connection is open."));
  const note =
    flows.length < maxFlows
      ? count(flows.length, "flow")
      : `The first ${maxFlows}; kubectl mooring flows lists more`;
  const listed = table(flows, [
    { title: "Protocol", cell: (it) => it.protocol },
    { title: "Direction", cell: ({ flow }) => (flow.openedBy === "Peer" ? "Inbound" : "Outbound") },
    { title: "Peer", class: "mono", cell: ({ flow }) => flow.peer },
    { title: "Public", class: "mono", cell: ({ flow }) => flow.public },
    { title: "Backend", class: "mono", cell: ({ flow }) => flow.backend },
    { title: "State", cell: ({ flow }) => flow.state },
    { title: "Expires in", class: "number", cell: ({ flow }) => duration(flow.expiresIn) },
  ]);
  return card("Flows", muted(note), listed);
}
