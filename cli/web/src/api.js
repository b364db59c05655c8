// Asks the plugin.

import { changed, currentRoute } from "./route.js";

/** @import { Answers } from "./types.js" */

export class Refusal extends Error {
  /**
   * @param {number} status 0 if the plugin does not answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The token of the last link, until the plugin has accepted or refused it. */
let offered = "";

/** Takes the token out of the link, so that the link can be shared. */
export function takeToken() {
  const { token, page = "" } = currentRoute().params;
  if (!token) return;
  offered = token.trim();
  history.replaceState(null, "", changed({ token: "", page }));
}

/**
 * Stores the offered token where new tabs find it too, unless it is that of an earlier run.
 * @param {AbortSignal} signal
 */
async function storeToken(signal) {
  const token = offered;
  if (!token) return;
  if ((await request("session", token, signal)).ok) localStorage.setItem("token", token);
  if (offered === token) offered = "";
}

/** @type {(path: string, token: string, signal: AbortSignal) => Promise<Response>} */
function request(path, token, signal) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(token)}` };
  return fetch(`/api/${path}`, { headers, signal }).catch(() => {
    throw new Refusal(0, "the plugin does not answer; run `kubectl mooring ui` again, and open its link");
  });
}

/**
 * @template {keyof Answers} Path
 * @param {Path} path
 * @param {{ name?: string, params?: Record<string, string>, signal: AbortSignal }} asked
 * @returns {Promise<Answers[Path]>}
 */
export async function get(path, { name = "", params, signal }) {
  await storeToken(signal);
  const query = new URLSearchParams({ ...params, name });
  const response = await request(`${path}?${query}`, localStorage.getItem("token") ?? "", signal);
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new Refusal(response.status, body?.error ?? `the plugin answered ${response.statusText}`);
}
