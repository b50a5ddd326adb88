// The table of transactions that have been open for a while. It is hidden while there are none.

import { fill, find, grouped, make } from "./page.js";

const MAX_PARTITIONS_NAMED = 3;

/**
 * @param {import("./page.js").Transaction} transaction
 * @returns {HTMLElement}
 */
function transactionRow({ id, state, producer, seconds, heldBack }) {
  const names = heldBack.map(({ topic, index }) => `${topic}-${index}`);
  const more = names.length > MAX_PARTITIONS_NAMED ? ` and ${grouped(names.length - MAX_PARTITIONS_NAMED)} more` : "";
  const records = heldBack.reduce((sum, partition) => sum + partition.records, 0);
  const name = id ?? `producer ${producer}`;
  return make(
    "tr",
    "",
    Object.assign(make("td", "", name), { title: name }),
    state === null ? make("td", "bad", "unknown") : make("td", "", state),
    make("td", "number", `${grouped(seconds)} s`),
    make("td", "", names.slice(0, MAX_PARTITIONS_NAMED).join(", ") + more || "-"),
    make("td", "number", grouped(records)),
  );
}

/**
 * @param {import("./page.js").Overview} overview
 * @returns {void}
 */
export function showTransactions({ transactions }) {
  find("transactions-panel", HTMLElement).hidden = transactions.length === 0;
  fill("transactions", ...transactions.map(transactionRow));
}
