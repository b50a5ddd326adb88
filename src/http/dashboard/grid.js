// Partitions by node: a map of them all, and a table that holds only the rows in view.

import { blank, colour, fill, find, grouped, make } from "./page.js";

/** @import { Partition, Replica } from "./page.js" */

const ROW_HEIGHT = 24;
const ROWS_KEPT = 30;
const ROWS_ABOVE = 8;
const LANE_HEIGHT = 14;
const LABEL_WIDTH = 56;
/** Where the high watermark is, in hundredths of a cell. */
const TICK = 80;
/** Where replicas share a pixel, the one that matters most is drawn last. */
const ROLES = ["in-sync", "leader", "joining", "out"];

const grid = find("grid", HTMLElement);
const map = find("map", HTMLCanvasElement);

/** @type {Partition[]} */
let partitions = [];
/** @type {number[]} */
let nodes = [];

/**
 * The scale is logarithmic, so that both one record and a million show.
 * @param {Replica | undefined} replica
 * @param {number | null} highWatermark
 * @returns {HTMLElement}
 */
function cell(replica, highWatermark) {
  if (!replica) return make("td", "");
  const { end, role } = replica;
  const gap = end === null || highWatermark === null ? 0 : end - highWatermark;
  const text = end === null ? "no answer" : grouped(end);
  const log = make(
    "div",
    `log ${role}`,
    text,
    make("span", "faint", gap ? ` ${gap > 0 ? "+" : ""}${grouped(gap)}` : ""),
  );
  const share = Math.min(Math.log10(1 + Math.abs(gap)) / 7, 1);
  const reach = end === null ? 0 : TICK + share * (gap > 0 ? 100 - TICK : -TICK);
  log.style.setProperty("--reach", `${reach}%`);
  log.title = `${role}: its log's end, and how far that is from the high watermark`;
  return make("td", "", log);
}

/**
 * @param {Partition} partition
 * @returns {HTMLElement}
 */
function row({ topic, index, highWatermark, isOffline, isBelowMinimum, replicas }) {
  const name = make("td", isBelowMinimum ? "bad" : "", `${topic}-${index}`);
  name.title = `${topic}-${index}${isBelowMinimum ? " is below min.insync.replicas" : ""}`;
  const known = highWatermark === null ? "?" : grouped(highWatermark);
  const mark = isOffline ? make("td", "number bad", "offline") : make("td", "number", known);
  const cells = nodes.map((node) =>
    cell(
      replicas.find((replica) => replica.node === node),
      highWatermark,
    ),
  );
  return sized(make("tr", "partition", name, mark, ...cells), 1);
}

/**
 * @param {HTMLElement} made
 * @param {number} rows
 * @returns {HTMLElement}
 */
function sized(made, rows) {
  made.style.height = `${rows * ROW_HEIGHT}px`;
  return made;
}

/** @returns {void} */
function showRows() {
  const wanted = Math.floor(grid.scrollTop / ROW_HEIGHT) - ROWS_ABOVE;
  const first = Math.max(0, Math.min(wanted, partitions.length - ROWS_KEPT));
  const kept = partitions.slice(first, first + ROWS_KEPT);
  const after = partitions.length - first - kept.length;
  fill("grid-rows", sized(make("tr", ""), first), ...kept.map(row), sized(make("tr", ""), after));
}

/** @returns {void} */
function showMap() {
  map.style.height = `${nodes.length * LANE_HEIGHT}px`;
  const pen = blank(map);
  const step = (map.clientWidth - LABEL_WIDTH) / partitions.length;
  const width = step > 4 ? step - 1 : Math.max(step, 1);
  const lanes = new Map(nodes.map((node, lane) => [node, lane * LANE_HEIGHT]));
  pen.fillStyle = colour("faint");
  for (const [node, top] of lanes) pen.fillText(`node ${node}`, 0, top + LANE_HEIGHT / 2);
  for (const role of ROLES) {
    pen.fillStyle = colour(role);
    for (const [at, { replicas }] of partitions.entries()) {
      for (const { node } of replicas.filter((replica) => replica.role === role)) {
        pen.fillRect(LABEL_WIDTH + at * step, lanes.get(node) ?? 0, width, LANE_HEIGHT - 2);
      }
    }
  }
}

/**
 * @param {Partition[]} shown
 * @param {number[]} holders
 * @returns {void}
 */
export function showGrid(shown, holders) {
  partitions = shown;
  nodes = holders;
  const heads = nodes.map((node) => make("th", "", `LEO on node ${node}`));
  fill("grid-head", make("th", "", "Partition"), make("th", "number", "HW"), ...heads);
  showMap();
  showRows();
}

grid.addEventListener("scroll", showRows);
map.addEventListener("click", ({ offsetX }) => {
  const at = Math.floor(((offsetX - LABEL_WIDTH) / (map.clientWidth - LABEL_WIDTH)) * partitions.length);
  grid.scrollTop = at * ROW_HEIGHT;
});
