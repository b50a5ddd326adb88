// Fetches an overview from the node twice a second, and shows it. What the user has chosen is kept in the page's address.

import { showGrid } from "./grid.js";
import { showGroups } from "./groups.js";
import { showMirror } from "./mirror.js";
import { fill, find, grouped, make, showNote } from "./page.js";
import { showPlots } from "./plots.js";
import { showFailure, showStatus } from "./status.js";
import { showTransactions } from "./transactions.js";

/** @import { Overview } from "./page.js" */

const REFRESH_INTERVAL_MILLIS = 500;
/** Each refused login counts towards the node's limit for this address. */
const REFUSED_INTERVAL_MILLIS = 30_000;
const FETCH_TIMEOUT_MILLIS = 10_000;
const NO_TOPICS = "There are no topics yet. To create one: abreast topics create --topic orders --partitions 3";

const choices = new URLSearchParams(location.search);
/** Ends the wait for the next refresh early. */
let wake = () => {};

/**
 * @param {string} name
 * @param {string | null} value
 * @returns {void}
 */
function choose(name, value) {
  if (value === null) choices.delete(name);
  else choices.set(name, value);
  history.replaceState(null, "", Object.assign(new URL(document.URL), { search: choices.toString() }));
  wake();
}

/**
 * @param {number} index
 * @returns {void}
 */
function goToPage(index) {
  find("grid", HTMLElement).scrollTop = 0;
  choose("page", index > 0 ? String(index) : null);
}

/**
 * @param {Overview} overview
 * @returns {void}
 */
function showEvents({ events: { lines, leftOut } }) {
  const items = lines.map(({ time, text, isAlarming, more }) => {
    const when = make("time", "", new Date(time).toLocaleString("sv-SE"));
    const rest = make("span", "faint", more ? ` (and ${grouped(more)} like it)` : "");
    return make("li", isAlarming ? "bad" : "", when, text, rest);
  });
  const older = `${grouped(leftOut)} older events are not shown. Use the filter, or \`abreast events\`.`;
  const note = leftOut ? older : items.length ? "" : "No event matches the filter.";
  fill("events", ...items, ...(note ? [make("li", "faint", note)] : []));
}

/**
 * @param {Overview} overview
 * @returns {void}
 */
function showPartitions({ controller, counts, matching, nodes, page, pageLength, partitions }) {
  const first = page * pageLength;
  fill(
    "shown",
    matching ? `${grouped(first + 1)} to ${grouped(first + partitions.length)} of ${grouped(matching)}` : "none",
  );
  const pages = { earlier: page - 1, later: page + 1 };
  for (const [id, target] of Object.entries(pages)) {
    const button = find(id, HTMLButtonElement);
    const exists = target >= 0 && target * pageLength < matching;
    button.hidden = matching <= pageLength;
    // A button that is really disabled would lose the keyboard focus.
    button.ariaDisabled = String(!exists);
    button.onclick = () => exists && goToPage(target);
  }
  const whyEmpty = counts.total ? "No partition matches." : controller === null ? "Unknown." : NO_TOPICS;
  showNote("no-partitions", matching ? "" : whyEmpty);
  showGrid(
    partitions,
    nodes.filter((node) => node.broker).map((node) => node.id),
  );
}

/** @returns {Promise<number>} how many milliseconds to wait for the next refresh */
async function refresh() {
  // `fetch` refuses a URL that contains a user and password, so they are left out. The browser remembers them anyway.
  const base = location.origin + location.pathname;
  const query = choices.toString();
  const signal = AbortSignal.timeout(FETCH_TIMEOUT_MILLIS);
  const response = await fetch(new URL(`dashboard/overview?${query}`, base), { signal }).catch(() => null);
  /** @type {Overview | null} */
  const overview = response?.ok ? await response.json().catch(() => null) : null;
  if (!overview) {
    showFailure(response && !response.ok ? response.status : null);
    return response?.status === 401 ? REFUSED_INTERVAL_MILLIS : REFRESH_INTERVAL_MILLIS;
  }
  if (query !== choices.toString()) return 0;
  showStatus(overview);
  showPlots(overview);
  showPartitions(overview);
  showGroups(overview, choices.get("group"));
  showTransactions(overview);
  showMirror(overview);
  showEvents(overview);
  return REFRESH_INTERVAL_MILLIS;
}

const filter = find("filter", HTMLInputElement);
filter.value = choices.get("filter") ?? "";
filter.addEventListener("input", () => {
  choose("filter", filter.value || null);
  goToPage(0);
});
for (const name of ["unwell", "every-event"]) {
  const box = find(name, HTMLInputElement);
  box.checked = choices.get(name) === "true";
  box.addEventListener("change", () => {
    choose(name, box.checked ? "true" : null);
    if (name === "unwell") goToPage(0);
  });
}
find("groups", HTMLElement).addEventListener("click", ({ target }) => {
  const name = target instanceof HTMLElement ? target.dataset.group : undefined;
  if (name !== undefined) choose("group", name === choices.get("group") ? null : name);
});

for (;;) {
  const wait = document.hidden ? REFRESH_INTERVAL_MILLIS : await refresh();
  await new Promise((resolve) => {
    wake = () => resolve(undefined);
    setTimeout(resolve, wait);
  });
}
