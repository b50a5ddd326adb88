// Fetches an overview from the node twice a second, and shows it.

import { showGrid } from "./grid.js";
import { fill, find, grouped, make } from "./page.js";
import { showPlots } from "./plots.js";

/** @import { ClusterEvent, ClusterNode, Group, Overview } from "./page.js" */

const REFRESH_INTERVAL_MILLIS = 500;
const FETCH_TIMEOUT_MILLIS = 10_000;
const MAX_EVENTS_KEPT = 10_000;
const MAX_EVENTS_SHOWN = 300;
/** A node failure causes an event of these kinds for each partition, so a run of them is shown as one line. */
const PER_PARTITION_KINDS = new Set(["isr_join", "isr_leave", "leader", "offline", "move"]);

const filter = find("filter", HTMLInputElement);
const unwell = find("unwell", HTMLInputElement);
const everyEvent = find("every-event", HTMLInputElement);

let page = 0;
let eventCount = 0;
/** @type {ClusterEvent[]} Newest first. */
let events = [];
/** Ends the wait for the next refresh early. */
let wake = () => {};

/**
 * @param {ClusterNode} node
 * @param {Overview} overview
 * @returns {HTMLElement}
 */
function card(node, { controller, releases }) {
  const vote = node.id === controller ? "controller" : node.voter && "voter";
  const notes = [node.state, vote, node.draining && "draining"].filter(Boolean).join(" · ");
  const load = node.broker ? `${grouped(node.replicas)} replicas, ${grouped(node.leaders)} leading` : "no partitions";
  return make(
    "div",
    node.state === "active" ? "node" : "node down",
    make("div", "", make("b", "", `Node ${node.id} `), notes),
    make("div", "faint", `${node.address} · version ${releases[node.id]?.version ?? "unknown"}`),
    make("div", "", load, make("span", "bad", node.out_of_sync ? `, ${grouped(node.out_of_sync)} out of sync` : "")),
  );
}

/**
 * @param {Group} group
 * @returns {HTMLElement}
 */
function groupRow({ name, state, members, clients, lags }) {
  const byTopic = Object.entries(lags);
  const lag = make(
    "td",
    "number",
    byTopic.length ? grouped(byTopic.reduce((sum, [, records]) => sum + records, 0)) : "-",
  );
  lag.title = byTopic.map(([topic, records]) => `${topic}: ${grouped(records)}`).join("\n");
  const cells = [name, members ? `${state}, ${grouped(members)}` : state, clients.join(", ")].map((text) =>
    Object.assign(make("td", "", text), { title: text }),
  );
  return make("tr", "", ...cells, lag);
}

/** @returns {void} */
function showEvents() {
  /** @type {{ event: ClusterEvent, more: number }[]} */
  const lines = [];
  /** @type {Map<string, { event: ClusterEvent, more: number }>} */
  const run = new Map();
  for (const event of events) {
    const first = run.get(event.kind);
    if (first && first.event.time - event.time < 2000) {
      first.more += 1;
      continue;
    }
    if (lines.length === MAX_EVENTS_SHOWN) break;
    const line = { event, more: 0 };
    lines.push(line);
    if (PER_PARTITION_KINDS.has(event.kind) && !everyEvent.checked) run.set(event.kind, line);
  }
  const items = lines.map(({ event, more }) => {
    const time = make("time", "", new Date(event.time).toLocaleString("sv-SE"));
    const rest = make("span", "faint", more ? ` (and ${grouped(more)} like it)` : "");
    return make("li", event.isAlarming ? "bad" : "", time, event.text, rest);
  });
  fill("events", ...items);
}

/**
 * @param {string} verdict
 * @param {string[]} problems
 * @returns {void}
 */
function showVerdict(verdict, problems) {
  fill("verdict", verdict);
  find("verdict", HTMLElement).classList.toggle("well", problems.length === 0);
  fill("problems", ...problems.map((problem) => make("li", "", problem)));
}

/**
 * @param {Overview} overview
 * @returns {void}
 */
function show(overview) {
  const { counts, matching, nodes, pageLength, partitions, problems } = overview;
  showVerdict(problems.length ? "Unwell" : "Healthy", problems);
  const [all, short, offline, moving] = [counts.total, counts.under_replicated, counts.offline, counts.moving].map(
    grouped,
  );
  fill("counts", `${all} partitions · ${short} under-replicated · ${offline} offline · ${moving} moving`);
  fill("about", `cluster ${overview.cluster}, feature level ${overview.featureLevel}, seen from node ${overview.me}`);
  fill("nodes", ...nodes.map((node) => card(node, overview)));
  showPlots(overview);

  page = overview.page;
  const first = page * pageLength;
  fill(
    "shown",
    matching ? `${grouped(first + 1)} to ${grouped(first + partitions.length)} of ${grouped(matching)}` : "none",
  );
  find("earlier", HTMLButtonElement).hidden = page === 0;
  find("later", HTMLButtonElement).hidden = first + pageLength >= matching;
  showGrid(
    partitions,
    nodes.filter((node) => node.broker).map((node) => node.id),
  );

  const isCapped = overview.groupCount > overview.groups.length;
  const groupNote = `the ${overview.groups.length} furthest behind, of ${grouped(overview.groupCount)}`;
  fill("group-count", isCapped ? groupNote : "");
  fill("groups", ...overview.groups.map(groupRow));
  // A node that has just restarted knows of fewer events for a moment.
  if (overview.eventCount > eventCount) {
    eventCount = overview.eventCount;
    events = [...overview.events, ...events].slice(0, MAX_EVENTS_KEPT);
    showEvents();
  }
}

/** @returns {string} */
function query() {
  const parameters = {
    filter: filter.value,
    unwell: String(unwell.checked),
    page: String(page),
    events: String(eventCount),
  };
  return new URLSearchParams(parameters).toString();
}

/** @returns {Promise<void>} */
async function refresh() {
  // `fetch` refuses a URL that contains a user and password, so they are left out. The browser remembers them anyway.
  const base = location.origin + location.pathname;
  const sentQuery = query();
  const response = await fetch(new URL(`dashboard/overview?${sentQuery}`, base), {
    signal: AbortSignal.timeout(FETCH_TIMEOUT_MILLIS),
  });
  if (!response.ok) throw new Error(await response.text());
  /** @type {Overview} */
  const overview = await response.json();
  if (sentQuery === query()) show(overview);
}

/**
 * @param {number} index
 * @returns {void}
 */
function goToPage(index) {
  page = Math.max(index, 0);
  find("grid", HTMLElement).scrollTop = 0;
  wake();
}

filter.addEventListener("input", () => goToPage(0));
unwell.addEventListener("change", () => goToPage(0));
everyEvent.addEventListener("change", showEvents);
find("earlier", HTMLElement).addEventListener("click", () => goToPage(page - 1));
find("later", HTMLElement).addEventListener("click", () => goToPage(page + 1));

for (;;) {
  try {
    if (!document.hidden) await refresh();
    document.body.classList.remove("lost");
  } catch (error) {
    document.body.classList.add("lost");
    showVerdict("No answer", [
      `This node does not answer, so what is shown is old. Try another node's page. (${error})`,
    ]);
  }
  await new Promise((resolve) => {
    wake = () => resolve(undefined);
    setTimeout(resolve, REFRESH_INTERVAL_MILLIS);
  });
}
