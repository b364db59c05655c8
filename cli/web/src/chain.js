// The chain of an address or a hostname, as a line of stations.

import { h } from "./dom.js";
import { badge, tone } from "./parts.js";

/** @import { Finding, Tone } from "./types.js" */

/** The links of an address that are API objects. All others are on the node. */
const OBJECTS = ["Claim", "Attachment", "Gateway", "Service", "Pod", "NATMap"];
const ORDER = [...OBJECTS, "Agent", "Node", "Kernel", "Route in", "Announcer", "Route out", "Filter"];
/** The links that a whole chain has, which show how far a broken one got. */
const USUAL = {
  admin: ORDER.filter((it) => it !== "Gateway" && it !== "Node"),
  tenant: ["Claim", "Attachment", "Service", "Node", "Route out", "Filter"],
};
const IN_NAMESPACE = ["Attachment", "Endpoint", "Domain"];
const OF_HOSTNAME = [...IN_NAMESPACE, "Gateway", "Route", "Listener", "Address"];
const WORDS = { ok: "holds", warning: "has a warning", broken: "is broken", idle: "is not reached" };

/**
 * @param {Finding[]} findings
 * @param {keyof typeof USUAL} reader
 * @param {string | null} node
 */
export function addressChain(findings, reader, node) {
  const links = stations(findings, ORDER, USUAL[reader]);
  return picture(links, OBJECTS, "In the API server", `On ${node ?? "the node"}`);
}

/** @param {Finding[]} findings */
export function hostnameChain(findings) {
  const links = stations(findings, OF_HOSTNAME, OF_HOSTNAME);
  return picture(links, IN_NAMESPACE, "In the namespace", "On the Gateway");
}

/** @param {Finding[]} findings */
export function verdict(findings) {
  const last = findings.at(-1);
  if (last?.state !== "Broken") return badge("ok", "The chain is whole");
  if (tone(last) === "idle") return badge("idle", "Attached to nothing");
  if (last.subject === "Call") return badge("warning", "Whole, but it refuses this connection");
  return badge("broken", `Breaks at ${last.subject}`);
}

/**
 * The links that were found, and then the usual ones that were not reached.
 * @param {Finding[]} findings
 * @param {string[]} order
 * @param {string[]} usual
 */
function stations(findings, order, usual) {
  /** @type {Map<string, Tone>} */
  const links = new Map();
  for (const it of findings) {
    if (it.state !== "Ok" || !links.has(it.subject)) links.set(it.subject, tone(it));
  }
  const last = findings.at(-1);
  if (last?.state === "Broken" && order.includes(last.subject)) {
    const ahead = order.slice(order.indexOf(last.subject));
    for (const subject of usual) {
      if (ahead.includes(subject) && !links.has(subject)) links.set(subject, "idle");
    }
  }
  return links;
}

/**
 * @param {Map<string, Tone>} links
 * @param {string[]} first The links of the first zone. The second has all others.
 * @param {string} firstTitle
 * @param {string} secondTitle
 */
function picture(links, first, firstTitle, secondTitle) {
  /** @type {(title: string, isFirst: boolean) => Element | false} */
  const zone = (title, isFirst) => {
    const own = [...links].filter(([subject]) => first.includes(subject) === isFirst);
    const items = own.map(([subject, state]) =>
      h(`li.${state}`, { "aria-label": `${subject} ${WORDS[state]}` }, h("span.mark"), subject),
    );
    return own.length > 0 && h("div.zone", {}, h("h3", {}, title), h("ol", {}, items));
  };
  return h("div.chain", {}, zone(firstTitle, true), zone(secondTitle, false));
}
