// Shows the view that the link names, and keeps it up to date.

import { get, Refusal, takeToken } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { onKey } from "./keys.js";
import { empty, sentence } from "./parts.js";
import { changed, currentRoute, link } from "./route.js";
import { address } from "./views/address.js";
import { addresses } from "./views/addresses.js";
import { node, nodes } from "./views/nodes.js";
import { overview } from "./views/overview.js";

/** @import { Route, Session, View } from "./types.js" */

const REFRESH_MS = 2000;
/** For a view that waits for the plugin's first lists. */
const WAITING_MS = 200;
/** A view that is slow to read rests this many times as long. */
const REST_FACTOR = 3;
const TYPING_MS = 100;

/** @type {{ section: string, title: string, list: View, one?: View, isForAdmins?: boolean }[]} */
const SECTIONS = [
  { section: "", title: "Overview", list: overview },
  { section: "addresses", title: "Addresses", list: addresses, one: address },
  { section: "nodes", title: "Nodes", list: nodes, one: node, isForAdmins: true },
];

/** @type {Record<number, string>} */
const FAILURES = {
  0: "No answer",
  400: "This link is not valid",
  401: "This page is locked",
  403: "Not allowed",
  404: "Not found",
};

const main = byId("main");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let showing = new AbortController();
/** The view whose data is on the page, if any. */
let shown = "";
let isPaused = false;
let typing = 0;

/** @param {Route} route */
const identity = ({ section, name, params }) => link(section, name, { in: (name && params.namespace) || "" });

/**
 * @param {Route} route
 * @param {Session} session
 */
function showFrame({ section, name }, { server, tenant }) {
  const tabs = SECTIONS.filter((it) => !(tenant && it.isForAdmins)).map((it) =>
    h("a", { href: link(it.section), "aria-current": it.section === section && "page" }, it.title),
  );
  patch(byId("tabs"), tabs);
  patch(byId("scope"), `${tenant ? `Namespace ${tenant}` : "All namespaces"} · ${server}`);
  document.title = `${name || SECTIONS.find((it) => it.section === section)?.title || "Not found"} · Mooring`;
}

/** @param {unknown} error */
function showFailure(error) {
  const { status, message } = error instanceof Refusal ? error : new Refusal(500, String(error));
  if (shown && status !== 404) {
    patch(
      byId("banner"),
      h("p", {}, status !== 400 && h("strong", {}, "Not up to date. "), sentence(message)),
    );
    return;
  }
  shown = "";
  const isLasting = status >= 400 && status < 500;
  const home = status !== 401 && h("a", { href: link("") }, "Go to the overview");
  const advice = [sentence(message), " ", isLasting ? home : "This page keeps trying."];
  patch(
    main,
    h("div.card.failure", { role: "alert" }, empty(FAILURES[status] ?? "Cannot read the cluster", advice)),
  );
}

/** @param {AbortSignal} signal */
async function refresh(signal) {
  const route = currentRoute();
  const session = await get("session", { signal });
  showFrame(route, session);
  const view = SECTIONS.find((it) => it.section === route.section)?.[route.name ? "one" : "list"];
  if (!view) throw new Refusal(404, "there is no such view");
  const content = await view({ ...route, session, signal });
  signal.throwIfAborted();
  patch(main, content);
  patch(byId("banner"), []);
  shown = identity(route);
}

/** @param {number} milliseconds */
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Refreshes until another view is asked for.
 * @param {() => void} [afterFirst]
 */
async function show(afterFirst) {
  showing.abort();
  showing = new AbortController();
  const { signal } = showing;
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    const start = performance.now();
    if (isFirst || !(isPaused || document.hidden)) {
      await refresh(signal).catch((error) => signal.aborted || showFailure(error));
    }
    if (isFirst && !signal.aborted) afterFirst?.();
    const least = main.querySelector("[data-waiting]") ? WAITING_MS : REFRESH_MS;
    await sleep(Math.max(least, REST_FACTOR * (performance.now() - start)));
  }
}

function onNavigation() {
  takeToken();
  clearTimeout(typing);
  const isNew = shown !== identity(currentRoute());
  if (isNew) {
    shown = "";
    patch(byId("banner"), []);
    main.replaceChildren(h("div.loading", { role: "status" }, "Reading the cluster…"));
    main.focus({ preventScroll: true });
  }
  scrollTo(0, 0);
  show(() => {
    for (const form of document.forms) form.reset();
  });
}

/** @param {Event} event */
function onForm(event) {
  const form = event.target instanceof Element && event.target.closest("form");
  if (!form || (event.type === "input" && form.role !== "search")) return;
  event.preventDefault();
  const fields = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));
  clearTimeout(typing);
  typing = window.setTimeout(() => {
    history.replaceState(null, "", changed(fields));
    show();
  }, TYPING_MS);
}

function togglePause() {
  isPaused = !isPaused;
  byId("live").classList.toggle("paused", isPaused);
  patch(byId("live"), isPaused ? "Paused" : "Live");
  if (!isPaused) show();
}

/** The system's theme holds until one is chosen. */
function showTheme() {
  const theme = localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  patch(byId("theme"), theme === "dark" ? "Light" : "Dark");
}

function toggleTheme() {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  showTheme();
}

byId("theme").onclick = toggleTheme;
prefersDark.onchange = showTheme;
byId("skip").onclick = () => main.focus();
byId("live").onclick = togglePause;
main.addEventListener("input", onForm);
main.addEventListener("submit", onForm);
addEventListener("keydown", onKey);
addEventListener("hashchange", onNavigation);
showTheme();
onNavigation();
