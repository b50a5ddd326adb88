// Throughput and latency since the page was opened, from the differences between the nodes' counters.

import { blank, colour, fill, find, make } from "./page.js";

/** @import { Flow, Overview, Readings, Stage } from "./page.js" */
/** @typedef {{ time: number, values: (number | null)[] }} Point */

const SHORTEST_SPAN_MILLIS = 30_000;
const LONGEST_SPAN_MILLIS = 300_000;
const STEP_MILLIS = 900;
const AXIS_WIDTH = 66;
const COLOURS = ["leader", "joining", "third"];
/** @type {Flow[]} */
const FLOWS = ["bytes_produced", "bytes_consumed", "replication_sent"];
/** @type {Stage[]} */
const STAGES = ["queue", "disk", "followers"];

/** @type {Point[]} */
const throughput = [];
/** @type {Point[]} */
const latency = [];
/** @type {Overview | undefined} */
let last;

/**
 * @param {number} value
 * @param {string[]} units each a thousand times the one before
 * @returns {string}
 */
function scaled(value, units) {
  const power = Math.max(0, Math.min(Math.floor(Math.log10(value) / 3), units.length - 1));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

/**
 * @param {number[]} counts
 * @param {number[]} bounds
 * @returns {number | null} in microseconds, or null if nothing was counted
 */
function p99(counts, bounds) {
  let rank = counts.reduce((sum, count) => sum + count, 0) * 0.99;
  for (const [at, count] of counts.entries()) {
    if (count > 0 && rank <= count) {
      const low = bounds[at - 1] ?? 0;
      return low + ((bounds[at] ?? low) - low) * (rank / count);
    }
    rank -= count;
  }
  return null;
}

/**
 * A node that did not answer both times, or has restarted in between, is left out.
 * @param {Overview} before
 * @param {Overview} now
 * @returns {void}
 */
function record(before, now) {
  /** @type {[Readings, Readings][]} */
  const pairs = [];
  for (const [node, reading] of Object.entries(now.readings)) {
    const earlier = before.readings[node];
    if (earlier && FLOWS.every((flow) => reading[flow] >= earlier[flow])) pairs.push([earlier, reading]);
  }
  /** @type {(read: (readings: Readings) => number) => number} */
  const rise = (read) => pairs.reduce((sum, [earlier, later]) => sum + read(later) - read(earlier), 0);
  const seconds = (now.time - before.time) / 1000;
  throughput.push({ time: now.time, values: FLOWS.map((flow) => rise((readings) => readings[flow]) / seconds) });
  const spreads = STAGES.map((stage) => [...now.bounds, 0].map((_, at) => rise((it) => it[stage].buckets[at] ?? 0)));
  latency.push({ time: now.time, values: spreads.map((counts) => p99(counts, now.bounds)) });
  for (const points of [throughput, latency]) {
    points.splice(
      0,
      points.findIndex(({ time }) => time >= now.time - LONGEST_SPAN_MILLIS),
    );
  }
}

/**
 * @param {string} id
 * @param {Point[]} points
 * @param {string[]} names
 * @param {string[]} units
 * @returns {void}
 */
function draw(id, points, names, units) {
  const canvas = find(id, HTMLCanvasElement);
  const pen = blank(canvas);
  const [width, floor] = [canvas.clientWidth - AXIS_WIDTH, canvas.clientHeight - 16];
  const now = points.at(-1)?.time ?? 0;
  const span = Math.max(SHORTEST_SPAN_MILLIS, now - (points[0]?.time ?? 0));
  const highest = Math.max(1000, ...points.flatMap(({ values }) => values.map((value) => value ?? 0)));
  const decade = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / decade) * decade;
  /** @type {(value: number) => number} */
  const y = (value) => floor - (value / top) * (floor - 8);

  for (const value of [0, top / 2, top]) {
    pen.fillStyle = colour("line");
    pen.fillRect(AXIS_WIDTH, y(value), width, 1);
    pen.fillStyle = colour("faint");
    pen.fillText(value ? scaled(value, units) : "0", 0, y(value));
  }
  pen.fillText(`${Math.round(span / 1000)} s ago`, AXIS_WIDTH, floor + 10);
  pen.fillText("now", AXIS_WIDTH + width - 24, floor + 10);

  pen.lineWidth = 1.5;
  pen.lineCap = "round";
  const keys = names.map((name, series) => {
    pen.strokeStyle = colour(COLOURS[series] ?? "ink");
    pen.beginPath();
    for (const [at, { time, values }] of points.entries()) {
      const [value, x] = [values[series], AXIS_WIDTH + width * (1 - (now - time) / span)];
      if (typeof value !== "number") continue;
      if (typeof points[at - 1]?.values[series] !== "number") pen.moveTo(x - 1, y(value));
      pen.lineTo(x, y(value));
    }
    pen.stroke();
    const latest = points.at(-1)?.values[series];
    const key = make("span", "", typeof latest === "number" ? `${name} ${scaled(latest, units)}` : name);
    key.style.setProperty("--colour", `var(--${COLOURS[series]})`);
    return key;
  });
  fill(`${id}-key`, ...keys);
}

/**
 * @param {Overview} overview
 * @returns {void}
 */
export function showPlots(overview) {
  if (last && Math.abs(overview.time - last.time) < STEP_MILLIS) return;
  if (last && overview.time > last.time) record(last, overview);
  last = overview;
  draw("throughput", throughput, ["produced", "consumed", "replicated"], ["B/s", "kB/s", "MB/s", "GB/s"]);
  draw("latency", latency, STAGES, ["µs", "ms", "s"]);
}
