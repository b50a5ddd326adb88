// Partitions by node: a canvas that shows every replica, and a table that holds only the rows in view.

import { blank, colour, fill, find, grouped, make, numberCell, partitionCell } from "./page.js";

/** @import { Partition, Replica, Role } from "./page.js" */

const ROW_HEIGHT = 24;
const RENDERED_ROWS = 30;
const ROWS_ABOVE = 8;
const LANE_HEIGHT = 14;
const LABEL_WIDTH = 56;
/** The position of the high watermark, as a percentage of a cell's width. */
const HW_PERCENT = 80;
/**
 * Each role's word, and the parts of a lane that its stripe covers, each as its top and its height. So no role is shown
 * by colour alone. This is also the drawing order: where replicas share a pixel, the most important role is drawn last.
 * @type {Record<Role, { word: string, bands: [number, number][] }>}
 */
const ROLES = {
  "in-sync": { word: "in sync", bands: [[8, 4]] },
  leader: { word: "leader", bands: [[0, 12]] },
  joining: { word: "joining", bands: [[0, 4]] },
  unknown: { word: "no answer", bands: [[5, 2]] },
  out: {
    word: "out",
    bands: [
      [0, 4],
      [8, 4],
    ],
  },
};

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
  const word = make("span", "role", ROLES[role].word);
  const text = end !== null ? grouped(end) : role === "unknown" ? "" : "no answer";
  const distance = make("span", "", gap ? ` ${gap > 0 ? "+" : ""}${grouped(gap)}` : "");
  const log = make("div", `log ${role}`, word, text, distance);
  const share = Math.min(Math.log10(1 + Math.abs(gap)) / 7, 1);
  const reach = end === null ? 0 : HW_PERCENT + share * (gap > 0 ? 100 - HW_PERCENT : -HW_PERCENT);
  log.style.setProperty("--reach", `${reach}%`);
  log.title = "The replica's role, its log's end, and how far that is from the high watermark";
  return make("td", "", log);
}

/**
 * @param {Partition} partition
 * @returns {HTMLElement}
 */
function row({ topic, index, highWatermark, condition, replicas }) {
  const state = make("td", ["in sync", "moving"].includes(condition) ? "condition" : "condition bad", condition);
  const cells = nodes.map((node) =>
    cell(
      replicas.find((replica) => replica.node === node),
      highWatermark,
    ),
  );
  return sized(make("tr", "partition", partitionCell(topic, index), state, numberCell(highWatermark), ...cells), 1);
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
  for (const [role, { bands }] of Object.entries(ROLES)) {
    context.fillStyle = colour(role);
    for (const [at, { replicas }] of partitions.entries()) {
      for (const { node } of replicas.filter((replica) => replica.role === role)) {
        for (const [top, height] of bands) {
          context.fillRect(LABEL_WIDTH + at * step, (lanes.get(node) ?? 0) + top, width, height);
        }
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
  const own = [make("th", "first", "Partition"), make("th", "condition", "State"), make("th", "number", "HW")];
  fill("grid-head", ...own, ...heads);
  grid.hidden = map.hidden = partitions.length === 0;
  showMap();
  showRows();
}

grid.addEventListener("scroll", showRows);
map.addEventListener("click", ({ offsetX }) => {
  const at = Math.floor(((offsetX - LABEL_WIDTH) / (map.clientWidth - LABEL_WIDTH)) * partitions.length);
  grid.scrollTop = at * ROW_HEIGHT;
});
