// One round of `cargo xtask bench ui-10000`. Takes an address and a name to search for, and prints each step
// with its milliseconds.

import { launchBrowser, shows, startPlugin } from "./harness.js";

/** @import { Page } from "playwright-core" */

/** @type {[string, number][]} */
const figures = [];

/**
 * @param {string} name
 * @param {() => Promise<unknown>} step
 */
async function time(name, step) {
  const start = performance.now();
  await step();
  figures.push([name, performance.now() - start]);
}

/** @type {(page: Page, text: string) => Promise<void>} */
async function search(page, text) {
  await page.getByRole("searchbox").fill(text);
  await shows(page.getByRole("status"), /^1 /);
  await shows(page.locator("tbody tr").first(), text);
}

const [address = "", name = ""] = process.argv.slice(2);
const WHOLE = /of 10,0\d\d/;
const browser = await launchBrowser();
const early = await browser.newPage();
early.setDefaultTimeout(600_000);
let link = "";
await time("From the command's start to the whole table", async () => {
  await time("From the command's start to the first rows", async () => {
    link = (await startPlugin()).link.replace("#/", "#/addresses");
    await early.goto(link);
    await shows(early.locator("tbody tr"), "Attached");
  });
  await time("A search for an address, meanwhile", () => search(early, address));
  await early.getByRole("searchbox").fill("");
  await shows(early.getByRole("status"), WHOLE);
});
await early.close();

// A new profile, with nothing cached.
const page = await browser.newPage();
await time("From opening the link to the whole table, after that", async () => {
  await page.goto(link);
  await shows(page.getByRole("status"), WHOLE);
});
await time("A search for a name", () => search(page, name));
await time("An address's chain", async () => {
  await page.locator("tbody a").first().click();
  await page.getByLabel("NATMap holds").waitFor();
});
await browser.close();
console.log(JSON.stringify(figures));
process.exit();
