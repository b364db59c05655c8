// A cluster with agents, and no class or address.

import assert from "node:assert/strict";
import { card, screenshots, shows, testsAs } from "./harness.js";

const test = testsAs();

test("each view says that it has nothing to show", async ({ page, go }) => {
  await shows(card(page, "Classes"), "No classes");
  await screenshots(page, "empty-overview");
  await go("addresses");
  await shows(page.locator("main"), "No addresses yet", "kubectl mooring reserve");
  await screenshots(page, "empty-addresses");
  await go("nodes");
  await shows(card(page, "node-1"), "No drift", "No workload on this node");
});

test("a slow answer shows as loading", async ({ page, go }) => {
  await shows(card(page, "Classes"));
  await page.route("**/api/nodes*", () => {});
  await go("nodes");
  await shows(page.getByRole("status"), "Reading the cluster");
  await screenshots(page, "loading");
});

test("a bad link says what is wrong with it", async ({ page, go }) => {
  for (const [route, words] of Object.entries({
    nowhere: "no such view",
    "nodes/node-9": "no agent has reported from a node named node-9",
    "addresses/203.0.113.777": "This link is not valid",
    "addresses/%zz": "This link is not valid",
    "addresses?state=asleep": "one of attached, reserved, failing",
  })) {
    await go(route);
    await shows(page.locator("main [role=alert]"), words);
  }
  await screenshots(page, "bad-link");
});

test("the token leaves the link, which is then locked to another browser", async ({ page, browser }) => {
  await shows(card(page, "Classes"));
  assert.doesNotMatch(page.url(), /token/);
  const tab = await page.context().newPage();
  await tab.goto(page.url());
  await shows(card(tab, "Classes"));

  const stranger = await browser.newPage();
  await stranger.goto(page.url());
  await shows(stranger.locator("main [role=alert]"), "This page is locked");
  await screenshots(stranger, "locked");
});

test("the link of an earlier run does not lock the page", async ({ page, plugin, go }) => {
  await shows(card(page, "Classes"));
  const tab = await page.context().newPage();
  await tab.goto(`${plugin.origin}/#/nodes?token=${"0".repeat(32)}`);
  await shows(card(tab, "node-1"));
  assert.doesNotMatch(tab.url(), /token/);
  await go("addresses");
  await shows(page.locator("main"), "No addresses yet");
});

test("the theme follows the system until one is chosen", async ({ page }) => {
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  await page.getByRole("button", { name: "Light" }).waitFor();
  assert.notEqual(await background(), light);
  await page.getByRole("button", { name: "Light" }).click();
  await page.reload();
  assert.equal(await background(), light);
});
