// Partitions by node: a canvas that shows every replica, and a table that holds only the rows in view.

import { blank, colour, fill, find, grouped, make } from "./page.js";

/** @import { Partition, Replica } from "./page.js" */

const ROW_HEIGHT = 24;
const RENDERED_ROWS = 30;
const ROWS_ABOVE = 8;
const LANE_HEIGHT = 14;
const LABEL_WIDTH = 56;
/** The position of the high watermark, as a percentage of a cell's width. */
const HW_PERCENT = 80;
/** The drawing order. Where replicas share a pixel, the most important role is drawn last. */
const ROLES = ["in-sync", "leader", "joining", "out"];

const grid = find("grid", HTMLElement);
const map = find("map", HTMLCanvasElement);

/** @type {Partition[]} */
let partitions = [];
/** @type {number[]} */
let nodes = [];

/**
 * One replica's bar. The scale is logarithmic, so that gaps of one record and of a million records are both visible.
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
  const reach = end === null ? 0 : HW_PERCENT + share * (gap > 0 ? 100 - HW_PERCENT : -HW_PERCENT);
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
 * @param {HTMLElement} element
 * @param {number} rows
 * @returns {HTMLElement}
 */
function sized(element, rows) {
  element.style.height = `${rows * ROW_HEIGHT}px`;
  return element;
}

/** @returns {void} */
function showRows() {
  const wanted = Math.floor(grid.scrollTop / ROW_HEIGHT) - ROWS_ABOVE;
  const first = Math.max(0, Math.min(wanted, partitions.length - RENDERED_ROWS));
  const kept = partitions.slice(first, first + RENDERED_ROWS);
  const after = partitions.length - first - kept.length;
  fill("grid-rows", sized(make("tr", ""), first), ...kept.map(row), sized(make("tr", ""), after));
}

/** @returns {void} */
function showMap() {
  map.style.height = `${nodes.length * LANE_HEIGHT}px`;
  const context = blank(map);
  const step = (map.clientWidth - LABEL_WIDTH) / partitions.length;
  const width = step > 4 ? step - 1 : Math.max(step, 1);
  const lanes = new Map(nodes.map((node, lane) => [node, lane * LANE_HEIGHT]));
  context.fillStyle = colour("faint");
  for (const [node, top] of lanes) context.fillText(`node ${node}`, 0, top + LANE_HEIGHT / 2);
  for (const role of ROLES) {
    context.fillStyle = colour(role);
    for (const [at, { replicas }] of partitions.entries()) {
      for (const { node } of replicas.filter((replica) => replica.role === role)) {
        context.fillRect(LABEL_WIDTH + at * step, lanes.get(node) ?? 0, width, LANE_HEIGHT - 2);
      }
    }
  }
}

/**
 * @param {Partition[]} shown
 * @param {number[]} brokers
 * @returns {void}
 */
export function showGrid(shown, brokers) {
  partitions = shown;
  nodes = brokers;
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
