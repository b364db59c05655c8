// The cluster of `xtask/src/ui/scene.rs`, as an admin sees it.

import assert from "node:assert/strict";
import { card, kubectl, screenshots, shows, testsAs } from "./harness.js";

const test = testsAs();
const FLOWING = /In [1-9][\d.]* [kM]bit\/s/;
/** A graph has been drawn for long enough to have a shape. */
const GRAPHED = /\d\d s ago/;

test("the overview shows how full each class is, and what does not work", async ({ page }) => {
  const classes = card(page, "Classes").getByRole("listitem");
  await shows(classes, "public", "IPv4", "5 attached", "60 idle", "189 free");
  await shows(classes, "premium", "Full", "1 waiting", "2 idle");
  await shows(card(page, "Needs attention"), "games/late", "shop/odd");
  await screenshots(page, "overview");
  await page.getByRole("link", { name: "premium" }).click();
  await shows(page.getByRole("status"), "3 of 70");
});

test("the table is searched, filtered, sorted and paged, all in its link", async ({ page, go }) => {
  const rows = page.locator("tbody tr");
  await go("addresses");
  await shows(page.getByRole("navigation", { name: "Pages" }), "1–50 of 70");
  await screenshots(page, "addresses");
  await page.getByRole("link", { name: "Next" }).click();
  await shows(page.getByRole("navigation", { name: "Pages" }), "51–70 of 70");

  for (const [text, name] of Object.entries({
    " ::FFFF:203.0.113.1 ": "shop/www",
    "NODE-2 Lob": "games/lobby",
    "2001:db8:6::25": "games/block",
  })) {
    await page.getByRole("searchbox").fill(text);
    await shows(rows.first(), name);
    assert.equal(await rows.count(), 1);
  }
  await page.getByRole("searchbox").fill("203.0.113.250");
  await shows(page.locator("main"), "No address matches", "See what is known of 203.0.113.250");
  await screenshots(page, "addresses-no-match");

  await page.getByRole("searchbox").fill("203.0.113.0/24");
  await shows(page.getByRole("status"), "65 of 70");
  await page.getByRole("link", { name: "Attached 5" }).click();
  await shows(page.getByRole("status"), "5 of 70");
  await page.getByRole("link", { name: "Name" }).click();
  await shows(rows.first(), "ci/runner");
  await page.getByRole("link", { name: "Name" }).click();
  await shows(rows.first(), "shop/www");

  const shared = await page.context().newPage();
  await shared.goto(page.url());
  await shows(shared.locator("tbody"));
  assert.equal(await shared.innerText("main"), await page.innerText("main"));
  assert.equal(await shared.getByRole("searchbox").inputValue(), "203.0.113.0/24");
});

test("an address shows its chain, traffic, drops and flows", async ({ page, go }) => {
  await go("addresses/203.0.113.1");
  await shows(card(page, "From claim to kernel"), "The chain is whole", "On node-1");
  await page.getByLabel("Kernel holds").waitFor();
  await shows(card(page, "Traffic"), FLOWING, GRAPHED);
  await shows(card(page, "Drops"), "PortClosed");
  await shows(card(page, "Flows").getByRole("row"), "tcp", "192.0.2.10:", "203.0.113.1:443", "Established");
  await shows(card(page, "History").getByRole("row"), "shop/vm-instance-web", "Still holds it");
  await screenshots(page, "address");
  await page.setViewportSize({ width: 390, height: 800 });
  await screenshots(page, "address-narrow");

  await page.getByLabel("Port", { exact: true }).fill("TCP/22");
  await page.keyboard.press("Enter");
  await shows(card(page, "Links"), "tcp/22 is not among the open ports");
  await page.getByLabel("Port", { exact: true }).fill("https");
  await page.keyboard.press("Enter");
  await shows(page.locator("#banner"), "write one port from 1 to 65535");
});

test("the history names an earlier holder, and is asked for a time as people write it", async ({
  page,
  go,
}) => {
  const history = card(page, "History");
  await go("addresses/198.19.1.1");
  await shows(card(page, "From claim to kernel"), "Attached to nothing");
  await shows(history.locator("tbody tr").first(), "shop/spare", "Still holds it");
  await shows(history.locator("tbody tr").last(), "shop/former");
  await screenshots(page, "address-reserved");
  for (const [time, words] of Object.entries({
    " Last Tuesday": "No holder is on record",
    teatime: "Cannot use this time",
  })) {
    await page.getByLabel("Held at").fill(time);
    await page.keyboard.press("Enter");
    await shows(history, words);
  }
});

test("a broken chain shows where it ends", async ({ page, go }) => {
  await go("addresses/late?namespace=games");
  await shows(card(page, "Links"), "PoolExhausted", "add a range to IPAddressClass premium");
  await page.getByLabel("Claim is broken").waitFor();
  await page.getByLabel("Kernel is not reached").waitFor();
  await screenshots(page, "address-broken");
});

test("a tenant's words stay text", async ({ page, go }) => {
  for (const route of ["", "addresses?q=odd", "addresses/odd?namespace=shop"]) {
    await go(route);
    await page.reload();
    await shows(page.locator("main"), "<img src=x onerror=alert(1)>");
    assert.equal(await page.locator("main img").count(), 0);
    assert.doesNotMatch(await page.innerText("main"), /\u202e/);
  }
});

test("all nodes show their maps and live traffic", async ({ page, go }) => {
  await go("nodes");
  await shows(card(page, "node-1"), "No drift", "203.0.113.1", "10.244.1.2", FLOWING, GRAPHED);
  await shows(card(page, "node-2"), "No drift", "2 addresses", FLOWING);
  await screenshots(page, "nodes");
  await page.getByRole("link", { name: "node-1" }).click();
  const lines = card(page, "NAT map").getByRole("row");
  await shows(lines, "203.0.113.1", "shop/vm-instance-web", "tcp/80, tcp/443", "primary", /[kM]bit\/s/);
  await shows(lines, "203.0.113.2", "from 192.0.2.0/24");
  await screenshots(page, "node");
  await page.getByRole("searchbox").fill("2001:db8:1::/64");
  await lines.filter({ hasText: "203.0.113.1" }).waitFor({ state: "detached" });
  assert.equal(await lines.count(), 2);
});

test("the keyboard alone leads to an address, and an update keeps the focus", async ({ page }) => {
  await shows(card(page, "Classes"));
  await page.keyboard.press("2");
  await shows(page.locator("tbody"));
  await page.keyboard.press("/");
  await page.keyboard.type("mail/");
  await shows(page.getByRole("status"), "2 of 70");
  await page.keyboard.press("ArrowDown");
  await page.keyboard.press("j");

  kubectl("mooring", "reserve", "-n=mail", "extra");
  await shows(page.getByRole("status"), "3 of 71");
  kubectl("mooring", "release", "-n=mail", "extra");
  await page.keyboard.press("Enter");
  await shows(page.locator("dl"), "smtp", "node-2");
  await page.goBack();
  await shows(page.getByRole("status"), "2 of 70");
});
