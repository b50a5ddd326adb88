// Throughput and latency since the page was opened, from the differences between the nodes' counters.

import { blank, colour, fill, find, make } from "./page.js";

/** @import { Flow, NodeMetrics, Overview, Stage } from "./page.js" */
/** @typedef {{ time: number, values: (number | null)[] }} Point */

const MIN_SPAN_MILLIS = 30_000;
const MAX_SPAN_MILLIS = 300_000;
const SAMPLE_INTERVAL_MILLIS = 900;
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
 * @param {string[]} units each unit is a thousand times the unit before it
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
 * Adds a point to each plot. A node is left out if it is missing from either overview, or has restarted in between.
 * @param {Overview} before
 * @param {Overview} now
 * @returns {void}
 */
function record(before, now) {
  /** @type {[NodeMetrics, NodeMetrics][]} */
  const pairs = [];
  for (const [node, later] of Object.entries(now.readings)) {
    const earlier = before.readings[node];
    if (earlier && FLOWS.every((flow) => later[flow] >= earlier[flow])) pairs.push([earlier, later]);
  }
  /** @type {(read: (metrics: NodeMetrics) => number) => number} */
  const rise = (read) => pairs.reduce((sum, [earlier, later]) => sum + read(later) - read(earlier), 0);
  const seconds = (now.time - before.time) / 1000;
  throughput.push({ time: now.time, values: FLOWS.map((flow) => rise((metrics) => metrics[flow]) / seconds) });
  /** @type {(stage: Stage) => number[]} */
  const histogram = (stage) => [...now.bounds, 0].map((_, at) => rise((metrics) => metrics[stage].buckets[at] ?? 0));
  latency.push({ time: now.time, values: STAGES.map((stage) => p99(histogram(stage), now.bounds)) });
  for (const points of [throughput, latency]) {
    points.splice(
      0,
      points.findIndex(({ time }) => time >= now.time - MAX_SPAN_MILLIS),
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
  const context = blank(canvas);
  const [width, floor] = [canvas.clientWidth - AXIS_WIDTH, canvas.clientHeight - 16];
  const now = points.at(-1)?.time ?? 0;
  const span = Math.max(MIN_SPAN_MILLIS, now - (points[0]?.time ?? 0));
  const highest = Math.max(1000, ...points.flatMap(({ values }) => values.map((value) => value ?? 0)));
  const decade = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / decade) * decade;
  /** @type {(value: number) => number} */
  const y = (value) => floor - (value / top) * (floor - 8);

  for (const value of [0, top / 2, top]) {
    context.fillStyle = colour("line");
    context.fillRect(AXIS_WIDTH, y(value), width, 1);
    context.fillStyle = colour("faint");
    context.fillText(value ? scaled(value, units) : "0", 0, y(value));
  }
  context.fillText(`${Math.round(span / 1000)} s ago`, AXIS_WIDTH, floor + 10);
  context.fillText("now", AXIS_WIDTH + width - 24, floor + 10);

  context.lineWidth = 1.5;
  context.lineCap = "round";
  const keys = names.map((name, series) => {
    context.strokeStyle = colour(COLOURS[series] ?? "ink");
    context.beginPath();
    for (const [at, { time, values }] of points.entries()) {
      const [value, x] = [values[series], AXIS_WIDTH + width * (1 - (now - time) / span)];
      if (typeof value !== "number") continue;
      if (typeof points[at - 1]?.values[series] !== "number") context.moveTo(x - 1, y(value));
      context.lineTo(x, y(value));
    }
    context.stroke();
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
  if (last && last.cluster !== overview.cluster) {
    throughput.length = latency.length = 0;
    last = undefined;
  }
  if (last && Math.abs(overview.time - last.time) < SAMPLE_INTERVAL_MILLIS) return;
  if (last && overview.time > last.time) record(last, overview);
  last = overview;
  draw("throughput", throughput, ["produced", "consumed", "replicated"], ["B/s", "kB/s", "MB/s", "GB/s"]);
  draw("latency", latency, STAGES, ["µs", "ms", "s"]);
}
