// The types of the JSON that the node sends, and the functions that write to the page. Text from the cluster is always
// inserted as a text node, and never as markup.

/**
 * @typedef {{ buckets: number[] }} Histogram
 * @typedef {"queue" | "disk" | "followers"} Stage
 * @typedef {"bytes_produced" | "bytes_consumed" | "replication_sent"} Flow
 * @typedef {Record<Stage, Histogram> & Record<Flow, number>} NodeMetrics
 * @typedef {{ id: number, address: string, state: string, broker: boolean, voter: string | null, draining: boolean,
 *   replicas: number, leaders: number, out_of_sync: number }} ClusterNode
 * @typedef {{ node: number, role: "leader" | "in-sync" | "joining" | "out", end: number | null }} Replica
 * @typedef {{ topic: string, index: number, highWatermark: number | null, isOffline: boolean, isBelowMinimum: boolean,
 *   replicas: Replica[] }} Partition
 * @typedef {{ name: string, state: string, members: number, clients: string[], lags: Record<string, number> }} Group
 * @typedef {{ time: number, kind: string, text: string, isAlarming: boolean }} ClusterEvent
 * @typedef {{ total: number, offline: number, under_replicated: number, moving: number }} Counts
 * @typedef {{ cluster: string, me: number, time: number, controller: number | null, problems: string[], counts: Counts,
 *   nodes: ClusterNode[], readings: Record<string, NodeMetrics>, bounds: number[], page: number, pageLength: number,
 *   matching: number, partitions: Partition[], groupCount: number, groups: Group[], events: ClusterEvent[],
 *   eventCount: number, featureLevel: number, releases: Record<string, { version: string } | null> }} Overview
 */

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page lacks ${id}`);
  return found;
}

/**
 * @param {string} tag
 * @param {string} classes
 * @param {(string | Node)[]} children
 * @returns {HTMLElement}
 */
export function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...children);
  return element;
}

/**
 * Replaces an element's children. If they would not change, the element is left alone, so that selected text stays
 * selected.
 * @param {string} id
 * @param {(string | Node)[]} children
 * @returns {void}
 */
export function fill(id, ...children) {
  const target = find(id, HTMLElement);
  const updated = /** @type {HTMLElement} */ (target.cloneNode(false));
  updated.append(...children);
  if (!updated.isEqualNode(target)) target.replaceChildren(...updated.childNodes);
}

/**
 * @param {number} number
 * @returns {string}
 */
export function grouped(number) {
  return number.toLocaleString("en-US");
}

/**
 * @param {string} name
 * @returns {string}
 */
export function colour(name) {
  return getComputedStyle(document.body).getPropertyValue(`--${name}`);
}

/**
 * Clears a canvas, and returns a context that draws in CSS pixels.
 * @param {HTMLCanvasElement} canvas
 * @returns {CanvasRenderingContext2D}
 */
export function blank(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  if (!context) throw new Error("the browser cannot draw");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}
