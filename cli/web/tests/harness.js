// Starts the plugin and the browser. `cargo xtask test-ui` runs the tests in a lab, whose kubeconfig they inherit.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { chromium } from "playwright-core";

/** @import { Browser, Locator, Page } from "playwright-core" */

/** Long enough for a heavily loaded machine. */
export const PATIENCE_MS = 60_000;

export function launchBrowser() {
  return chromium.launch({
    executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
    // Playwright itself turns off background networking, updates and sync.
    args: ["--disable-gpu", "--disable-quic"],
  });
}

/** @param {string[]} flags */
export async function startPlugin(...flags) {
  const child = spawn("kubectl", ["mooring", "ui", "--port=0", ...flags], {
    stdio: ["ignore", "pipe", "pipe"],
  });
  let errors = "";
  child.stderr.on("data", (text) => {
    errors += text;
  });
  const stop = () => child.kill();
  process.on("exit", stop);
  for await (const link of createInterface(child.stdout)) return { link, origin: new URL(link).origin, stop };
  await once(child, "close");
  throw new Error(`the plugin printed no link: ${errors}`);
}

/** @param {string[]} words */
export const kubectl = (...words) => execFileSync("kubectl", words, { encoding: "utf8" });

/**
 * Gives a function that declares a test of the page, as the user of `flags` sees it. Each test has a browser
 * profile and a plugin of its own, and fails if the page throws, breaks its policy or asks another origin.
 * @param {string[]} flags
 */
export function testsAs(...flags) {
  const browser = launchBrowser();
  after(async () => (await browser).close());
  /** @type {(name: string, body: (visit: Visit) => Promise<void>) => void} */
  return (name, body) =>
    test(name, async (context) => {
      const plugin = await startPlugin(...flags);
      context.after(plugin.stop);
      const profile = await (await browser).newContext({ viewport: { width: 1280, height: 800 } });
      context.after(() => profile.close());
      profile.setDefaultTimeout(PATIENCE_MS);
      /** @type {string[]} */
      const faults = [];
      profile.on("weberror", (it) => faults.push(String(it.error())));
      profile.on("dialog", (it) => faults.push(`a dialog says ${it.message()}`));
      profile.on("request", (it) => it.url().startsWith(`${plugin.origin}/`) || faults.push(it.url()));
      profile.on(
        "console",
        (it) => it.text().startsWith("Failed to load resource") || faults.push(it.text()),
      );
      const page = await profile.newPage();
      await page.goto(plugin.link);
      const go = (/** @type {string} */ route) => page.goto(`${plugin.origin}/#/${route}`);
      await body({ page, plugin, go, browser: await browser }).catch(async (error) => {
        throw new Error(`${page.url()} shows:\n${await page.innerText("body")}`, { cause: error });
      });
      assert.deepEqual(faults, []);
    });
}

/**
 * @typedef {object} Visit
 * @property {Page} page
 * @property {Browser} browser
 * @property {Awaited<ReturnType<typeof startPlugin>>} plugin
 * @property {(route: string) => Promise<unknown>} go
 */

/**
 * Waits until an element has all these texts.
 * @param {Locator} element
 * @param {(string | RegExp)[]} texts
 */
export function shows(element, ...texts) {
  return texts
    .reduce((found, hasText) => found.filter({ hasText }), element)
    .first()
    .waitFor();
}

/** @type {(page: Page, name: string) => Locator} */
export const card = (page, name) => page.getByRole("region", { name, exact: true });

/**
 * Saves the page in both themes, and checks that nothing sticks out of the window.
 * @param {Page} page
 * @param {string} name
 */
export async function screenshots(page, name) {
  for (const colorScheme of /** @type {const} */ (["dark", "light"])) {
    await page.emulateMedia({ colorScheme });
    await page.locator(`[data-theme=${colorScheme}]`).waitFor();
    const path = `${process.env.SCREENSHOTS}/${name}-${colorScheme}.png`;
    await page.screenshot({ path, fullPage: true, animations: "disabled" });
  }
  assert.ok(
    await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth),
    `${name} is too wide`,
  );
}
