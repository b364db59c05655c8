// The same cluster, once `publish_hostnames` has put two tenants on one Gateway.

import assert from "node:assert/strict";
import { card, screenshots, shows, testsAs } from "./harness.js";

const CHAIN = "From endpoint to Gateway";
const asAdmin = testsAs();
const asTenant = testsAs("--as=tenant-of-shop", "--namespace=shop");

asAdmin("a hostname is found in any spelling, and by its Gateway's address", async ({ page, go }) => {
  await go("addresses?q=203.0.113.200");
  await shows(page.getByRole("status"), "2 of 73");
  await shows(page.locator("tbody tr"), "www.mail.example", "mail/webmail", "HTTP via edge/shared");
  await screenshots(page, "hostnames");
  await page.getByRole("searchbox").fill("WWW.Mail.Example.");
  await shows(page.getByRole("status"), "1 of 73");
  await page.getByRole("link", { name: "www.mail.example" }).click();
  await shows(card(page, CHAIN), "The chain is whole");
  await shows(page.locator("dl"), "http://www.mail.example", "edge/shared, port 80", "203.0.113.200");
  await page.getByLabel("Listener holds").waitFor();
  await screenshots(page, "hostname");
  await page.setViewportSize({ width: 390, height: 800 });
  await screenshots(page, "hostname-narrow");
});

asTenant("a tenant sees only its own hostnames, and where a chain breaks", async ({ page, go }) => {
  await go("addresses?q=.example");
  await shows(page.getByRole("status"), "2 of 6");
  const names = await page.locator("tbody td:first-child").allInnerTexts();
  assert.deepEqual(names, ["www.games.example", "www.shop.example"]);

  await page.getByRole("link", { name: "www.games.example" }).click();
  await shows(card(page, "Links"), "HostnameNotAllowed", "use a name under shop.example");
  await page.getByLabel("Domain is broken").waitFor();
  await page.getByLabel("Route is not reached").waitFor();
  await screenshots(page, "hostname-broken");

  await go("addresses/www.shop.example");
  await shows(card(page, CHAIN), "The chain is whole");
  await go("addresses/www.mail.example");
  await shows(page.locator("main [role=alert]"), "namespace shop has no address www.mail.example");
});
