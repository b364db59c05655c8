// Who has held an address, as a card of its view.

import { get, Refusal } from "../api.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { badge, card, empty, field, muted, sentence, table } from "../parts.js";

/** @import { Context, History } from "../types.js" */

/** It changes seldom, and a prefix's is costly to read. */
const KEEP_MS = 20_000;

/** @type {{ key: string, at: number, answer: History | Refusal } | undefined} */
let last;

/**
 * Its failure stays within the card.
 * @param {string} address
 * @param {Context} context
 */
export async function history(address, { params: { time = "" }, signal }) {
  const key = `${address} ${time}`;
  if (last?.key !== key || Date.now() - last.at > KEEP_MS) {
    const answer = await get("history", { name: address, params: { time }, signal }).catch((error) => error);
    signal.throwIfAborted();
    last = { key, at: Date.now(), answer };
  }
  const form = h(
    "form.inline",
    { "aria-label": "Who held it at a time" },
    field("time", "Held at", "e.g. yesterday 14:05"),
    h("button", {}, "Look up"),
  );
  const { answer } = last;
  return card(
    "History",
    form,
    answer instanceof Refusal ? empty("No history to show", sentence(answer.message)) : holders(answer),
  );
}

/** @param {History} history */
function holders({ at, records, caveats }) {
  const listed = table(records.rows, [
    { title: "Holder", cell: ({ holder }) => [muted(`${holder.namespace}/`), holder.name] },
    { title: "Kind", cell: ({ holder }) => holder.kind },
    { title: "Address", class: "mono", cell: ({ holder }) => holder.address },
    {
      title: "From",
      class: "wrap",
      cell: ({ from, certain }) => [from, " ", certain === false && badge("warning", "Uncertain")],
    },
    { title: "Until", class: "wrap", cell: ({ until }) => until ?? muted("Still holds it") },
  ]);
  const notes = [
    at && `Holders from ${at[0]} until ${at[1]}.`,
    records.total > records.size &&
      `These are the newest of ${number(records.total)}; kubectl mooring history lists all.`,
    ...caveats,
  ].filter(Boolean);
  return [
    records.total > 0 ? listed : empty("No holder is on record"),
    notes.length > 0 && h("p.notes.muted.small", {}, notes.join(" ")),
  ];
}
