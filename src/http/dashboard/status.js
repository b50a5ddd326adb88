// The header, the list of problems and the nodes' cards. They also say why a refresh has failed.

import { fill, find, grouped, make, showNote } from "./page.js";

/** @import { ClusterNode, Overview } from "./page.js" */

/** @type {Map<string, string>} The address of each other node's dashboard, by node id. */
const otherDashboards = new Map();

/**
 * Without a controller the cluster's metadata may be out of date, so only a node's own answer says that it runs.
 * @param {ClusterNode} node
 * @param {Overview} overview
 * @returns {HTMLElement}
 */
function card(node, { controller, releases, fullDisks }) {
  const isKnown = controller !== null;
  const isFull = fullDisks.includes(node.id);
  const state = isKnown ? node.state : releases[node.id] ? "running, state unknown" : "no answer";
  const vote = node.id === controller ? "controller" : node.voter && "voter";
  const notes = [state, isFull && "disk full", vote, node.draining && "draining"].filter(Boolean).join(" · ");
  const leading = isKnown ? `, ${grouped(node.leaders)} leading` : "";
  const load = node.broker ? `${grouped(node.replicas)} replicas${leading}` : "no partitions";
  const outOfSync = isKnown && node.out_of_sync ? `, ${grouped(node.out_of_sync)} out of sync` : "";
  return make(
    "div",
    state === "active" && !isFull ? "node" : !isKnown && releases[node.id] ? "node unknown" : "node down",
    make("div", "", make("b", "", `Node ${node.id} `), notes),
    make("div", "faint", `${node.address} · version ${releases[node.id]?.version ?? "unknown"}`),
    make("div", "", load, make("span", "bad", outOfSync)),
  );
}

/**
 * @param {string} verdict
 * @param {(string | Node)[][]} problems
 * @returns {void}
 */
function showVerdict(verdict, problems) {
  fill("verdict", verdict);
  find("verdict", HTMLElement).classList.toggle("well", problems.length === 0);
  fill("problems", ...problems.map((problem) => make("li", "", ...problem)));
}

/**
 * @param {string} host
 * @returns {boolean}
 */
function isLoopback(host) {
  return /^(localhost|127\.[\d.]+|\[::1\])$/.test(host);
}

/**
 * @param {Overview} overview
 * @returns {void}
 */
function rememberDashboards({ me, nodes, dashboards }) {
  for (const id of otherDashboards.keys())
    if (!nodes.some((node) => String(node.id) === id)) otherDashboards.delete(id);
  for (const [id, address] of Object.entries(dashboards)) {
    const url = /^https?:\/\//.test(address) ? URL.parse(address) : null;
    // Another host's loopback address would lead to the viewer's own machine.
    const isReachable = url && (!isLoopback(url.hostname) || isLoopback(location.hostname));
    if (isReachable && id !== String(me)) otherDashboards.set(id, url.href);
  }
}

/**
 * @param {Overview} overview
 * @returns {void}
 */
export function showStatus(overview) {
  const { controller, counts, possibleLosses, problems } = overview;
  document.body.classList.remove("lost");
  rememberDashboards(overview);
  showVerdict(
    problems.length ? "Unwell" : "Healthy",
    problems.map((problem) => [problem]),
  );
  const times = possibleLosses === 1 ? "once" : `${grouped(possibleLosses)} times`;
  showNote("losses", possibleLosses ? `Possible loss of records (${times})` : "");
  const [short, offline, moving] = [counts.under_replicated, counts.offline, counts.moving].map(grouped);
  const conditions = `${short} under-replicated · ${offline} offline · ${moving} moving`;
  fill(
    "counts",
    `${grouped(counts.total)} partitions · ${controller === null ? "their state is unknown" : conditions}`,
  );
  fill("about", `cluster ${overview.cluster}, feature level ${overview.featureLevel}, seen from node ${overview.me}`);
  fill("nodes", ...overview.nodes.map((node) => card(node, overview)));
}

/**
 * @param {number | null} status the HTTP status, or null if the node did not answer
 * @returns {void}
 */
export function showFailure(status) {
  document.body.classList.add("lost");
  fill("counts", "the cluster's state is unknown");
  const isOld = "What is shown below is out of date.";
  if (status === 401) {
    showVerdict("Login refused", [[`The node does not accept your login. Reload the page to log in again. ${isOld}`]]);
  } else if (status === 403) {
    showVerdict("Not allowed", [[`Your user lacks the right to describe the cluster. ${isOld}`]]);
  } else {
    const links = [...otherDashboards].flatMap(([id, href], at) => [
      at ? ", " : "Try the dashboard of ",
      Object.assign(make("a", "", `node ${id}`), { href: href + location.search }),
    ]);
    const cause = status === null ? "This node does not answer." : "This node runs, but has not joined the cluster.";
    const advice = links.length ? links : ["Try the dashboard of another node"];
    showVerdict(status === null ? "No answer" : "Not ready", [[`${cause} ${isOld} `, ...advice, "."]]);
  }
}
