// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

/** @import { Child } from "./types.js" */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

const SVG_TAGS = new Set(["svg", "rect", "path"]);
/** Control characters, and those that reorder or break a line. */
const UNSAFE = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;

/**
 * @param {string} selector A tag and its classes, such as `span.badge`.
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(selector, attributes = {}, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const name of classes) element.classList.add(name);
  element.append(...nodes(children));
  return element;
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child instanceof Node) return [child];
  // A false one keeps its place, so that `patch` pairs its siblings with their earlier selves.
  const text = child === false || child == null ? "" : String(child);
  return [new Text(text.replace(UNSAFE, (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`))];
}

/**
 * Changes only what differs, so that an update keeps the focus, the selection and what is being typed.
 * @param {Element} parent
 * @param {Child} content
 */
export function patch(parent, content) {
  const wanted = nodes(content);
  const present = [...parent.childNodes];
  for (const [index, fresh] of wanted.entries()) {
    const old = present[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element && fresh instanceof Element) patchElement(old, fresh);
    else if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  }
  for (const surplus of present.slice(wanted.length)) surplus.remove();
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function patchElement(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
}

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}
