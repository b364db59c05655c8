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

/** Moves the token from the link to this origin's storage, where new tabs find it too. */
export function takeToken() {
  const { token, page = "" } = currentRoute().params;
  if (!token) return;
  localStorage.setItem("token", token.trim());
  history.replaceState(null, "", changed({ token: "", page }));
}

/**
 * @template {keyof Answers} Path
 * @param {Path} path
 * @param {{ name?: string, params?: Record<string, string>, signal: AbortSignal }} request
 * @returns {Promise<Answers[Path]>}
 */
export async function get(path, { name = "", params, signal }) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(localStorage.getItem("token") ?? "")}` };
  const query = new URLSearchParams({ ...params, name });
  const response = await fetch(`/api/${path}?${query}`, { headers, signal }).catch(() => {
    throw new Refusal(0, "the plugin does not answer; run `kubectl mooring ui` again, and open its link");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new Refusal(response.status, body?.error ?? `the plugin answered ${response.statusText}`);
}
