// All that a view shows is in its link: `#/SECTION/NAME?PARAMETERS`.

/** @import { Route, Row } from "./types.js" */

/** @returns {Route} */
export function currentRoute() {
  const [path = "", ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section = "", ...rest] = path.split("/");
  const params = Object.fromEntries(new URLSearchParams(query.join("?")));
  return { section: section.toLowerCase(), name: decoded(rest.join("/")), params };
}

/** @param {string} text */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    // The plugin then says what is wrong with the name.
    return text;
  }
}

/**
 * @param {string} section
 * @param {string} name
 * @param {Record<string, string>} params Empty ones are left out.
 */
export function link(section, name = "", params = {}) {
  const path = name && `/${encodeURIComponent(name).replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return `#/${section}${path}${query && `?${query}`}`;
}

/**
 * The present view with other parameters, from its first page.
 * @param {Record<string, string>} changes
 */
export function changed(changes) {
  const { section, name, params } = currentRoute();
  return link(section, name, { ...params, page: "", ...changes });
}

/**
 * By its name, since a row may have no address, or one that another row has too.
 * @param {Row} row
 */
export const rowLink = (row) => link("addresses", row.selector, { namespace: row.namespace });
