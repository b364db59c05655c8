// An address's chain from claim to kernel, as a line of stations.

import { h } from "./dom.js";
import { tone } from "./parts.js";

/** @import { Finding, Tone } from "./types.js" */

/** The links that are API objects. All others are on the node. */
const OBJECTS = ["Claim", "Attachment", "Gateway", "Service", "Pod", "NATMap"];
const ORDER = [...OBJECTS, "Agent", "Node", "Kernel", "Route in", "Announcer", "Route out", "Filter"];
/** The links that a whole chain has, which show how far a broken one got. */
const USUAL = {
  admin: ORDER.filter((it) => it !== "Gateway" && it !== "Node"),
  tenant: ["Claim", "Attachment", "Service", "Node", "Route out", "Filter"],
};

/**
 * @param {Finding[]} findings
 * @param {keyof typeof USUAL} reader
 * @param {string | null} node
 */
export function chain(findings, reader, node) {
  /** @type {Map<string, Tone>} */
  const links = new Map();
  for (const it of findings) {
    if (it.state !== "Ok" || !links.has(it.subject)) links.set(it.subject, tone(it));
  }
  const last = findings.at(-1);
  if (last?.state === "Broken" && ORDER.includes(last.subject)) {
    const ahead = ORDER.slice(ORDER.indexOf(last.subject));
    for (const subject of USUAL[reader]) {
      if (ahead.includes(subject) && !links.has(subject)) links.set(subject, "idle");
    }
  }

  const words = { ok: "holds", warning: "has a warning", broken: "is broken", idle: "is not reached" };
  /** @type {(title: string, isObject: boolean) => Element | false} */
  const zone = (title, isObject) => {
    const own = [...links].filter(([subject]) => OBJECTS.includes(subject) === isObject);
    const stations = own.map(([subject, state]) =>
      h(`li.${state}`, { "aria-label": `${subject} ${words[state]}` }, h("span.mark"), subject),
    );
    return own.length > 0 && h("div.zone", {}, h("h3", {}, title), h("ol", {}, stations));
  };
  return h("div.chain", {}, zone("In the API server", true), zone(`On ${node ?? "the node"}`, false));
}
