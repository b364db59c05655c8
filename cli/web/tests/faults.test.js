// The same cluster, after node-1 has lost a route and node-3 its agent.

import { card, screenshots, shows, testsAs } from "./harness.js";

const test = testsAs();

test("drift and a dead agent show on their nodes and in their addresses' chains", async ({ page, go }) => {
  await shows(card(page, "Needs attention"), "node-1", "NoConfig");
  await go("nodes");
  await shows(card(page, "node-1"), "1 address drifted", "HostRouteMissing");
  await shows(card(page, "node-3"), "Agent down", "logs mooring-agent-node-3");
  await screenshots(page, "nodes-faults");
  await go("nodes/node-1");
  await shows(card(page, "NAT map").locator("tbody tr").first(), "203.0.113.1", "HostRouteMissing");
  await screenshots(page, "node-drift");
  await go("addresses/203.0.113.1");
  await page.getByLabel("Route in is broken").waitFor();
  await shows(card(page, "Flows"), 'answers "the agent has yet to read the kernel"');
  await screenshots(page, "address-drift");
  await go("addresses/runner?namespace=ci");
  await page.getByLabel("Agent is broken").waitFor();
});

test("when the plugin ends, the page keeps its data and says that it is old", async ({
  page,
  plugin,
  go,
}) => {
  await shows(card(page, "Classes"), "premium");
  plugin.stop();
  await shows(page.locator("#banner"), "Not up to date", "the plugin does not answer");
  await shows(card(page, "Classes"), "premium");
  await screenshots(page, "stale");
  await go("addresses");
  await shows(page.locator("main [role=alert]"), "No answer");
});
