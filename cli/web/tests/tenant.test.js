// The same cluster, as the tenant of `shop` sees it.

import assert from "node:assert/strict";
import { card, screenshots, shows, testsAs } from "./harness.js";

const test = testsAs("--as=tenant-of-shop", "--namespace=shop");

test("a tenant sees its allowances and its own addresses, and is sent nothing of another's", async ({
  page,
  go,
}) => {
  /** @type {string[]} */
  const bodies = [];
  await page.route("**/api/*", async (route) => {
    const response = await route.fetch();
    bodies.push(await response.text());
    await route.fulfill({ response });
  });
  await page.reload();
  await shows(card(page, "Classes").getByRole("listitem"), "public", "64 addresses allowed", "3 held");
  assert.deepEqual(await page.locator("#tabs a").allInnerTexts(), ["Overview", "Addresses"]);
  await screenshots(page, "tenant-overview");

  await go("addresses");
  await shows(page.getByRole("status"), "4 of 4");
  const names = await page.locator("tbody td:nth-child(2)").allInnerTexts();
  assert.deepEqual(names.sort(), ["odd", "spare", "ssh", "www"]);
  await screenshots(page, "tenant-addresses");

  await page.getByRole("link", { name: "203.0.113.1", exact: true }).click();
  await shows(card(page, "From claim to kernel"), "The chain is whole");
  await shows(card(page, "Traffic"), "only an admin");
  await screenshots(page, "tenant-address");

  await page.unrouteAll({ behavior: "ignoreErrors" });
  const sent = bodies.join();
  assert.match(sent, /203\.0\.113\.1/);
  assert.doesNotMatch(sent, /smtp|lobby|agency|10\.244\./);
});

test("another's address looks like one that nobody has, and nodes are closed", async ({ page, go }) => {
  for (const [route, words] of Object.entries({
    "addresses/203.0.113.3": "namespace shop has no address 203.0.113.3",
    "addresses/203.0.113.250": "namespace shop has no address 203.0.113.250",
    "addresses/smtp?namespace=mail": "is forbidden",
    "nodes/node-1": "only an admin",
  })) {
    await go(route);
    await shows(page.locator("main [role=alert]"), words);
  }
  await go("addresses?namespace=mail");
  await shows(page.locator("main"), "No address matches");
});
