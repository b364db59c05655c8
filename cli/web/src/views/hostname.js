// One hostname on a shared Gateway, and its chain.

import { hostnameChain, verdict } from "../chain.js";
import { h } from "../dom.js";
import { addressLink, badge, card, facts, finding, heading, namespaceLink, TONES } from "../parts.js";

/** @import { Context, Finding, Row } from "../types.js" */

/**
 * @param {Row} row
 * @param {Finding[]} findings
 * @param {Context} context
 */
export function hostname(row, findings, { session }) {
  const { gateway } = row;
  // The Gateway may be in a namespace that a tenant cannot read, and may show a DNS name.
  const addresses = gateway?.addresses.map((it) =>
    h("div", {}, !session.tenant && /^[\d.]+$|:/.test(it) ? addressLink(it) : h("span.mono", {}, it)),
  );
  const links = findings.map((it) => finding(it, it.subject));
  return [
    heading(h("span.mono", {}, row.hostname), badge(TONES[row.state], row.status)),
    facts([
      ["Name", row.name],
      ["Namespace", namespaceLink(row.namespace)],
      ["Attached to", row.attachedTo],
      ["URL", row.url && h("span.mono", {}, row.url)],
      ["Gateway", gateway && `${gateway.namespace}/${gateway.name}, port ${gateway.port}`],
      ["DNS should point at", !!addresses?.length && addresses],
    ]),
    card("From endpoint to Gateway", verdict(findings), hostnameChain(findings)),
    card("Links", null, h("ul.findings", {}, links)),
  ];
}
