// What the node sends, and the few ways in which the page is written to. Text from the cluster only ever becomes a
// text node.

/**
 * @typedef {{ buckets: number[] }} Spread
 * @typedef {"queue" | "disk" | "followers"} Stage
 * @typedef {"bytes_produced" | "bytes_consumed" | "replication_sent"} Flow
 * @typedef {Record<Stage, Spread> & Record<Flow, number>} Readings
 * @typedef {{ id: number, address: string, state: string, broker: boolean, voter: string | null, draining: boolean,
 *   replicas: number, leaders: number, out_of_sync: number }} ClusterNode
 * @typedef {{ node: number, role: "leader" | "in-sync" | "joining" | "out", end: number | null }} Replica
 * @typedef {{ topic: string, index: number, highWatermark: number | null, isOffline: boolean, isBelowMinimum: boolean,
 *   replicas: Replica[] }} Partition
 * @typedef {{ name: string, state: string, members: number, clients: string[], lags: Record<string, number> }} Group
 * @typedef {{ time: number, kind: string, text: string, isAlarming: boolean }} ClusterEvent
 * @typedef {{ total: number, offline: number, under_replicated: number, moving: number }} Counts
 * @typedef {{ cluster: string, me: number, time: number, controller: number | null, problems: string[], counts: Counts,
 *   nodes: ClusterNode[], readings: Record<string, Readings>, bounds: number[], page: number, pageLength: number,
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
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

/**
 * Leaves alone what has not changed, so that text can be selected.
 * @param {string} id
 * @param {(string | Node)[]} children
 * @returns {void}
 */
export function fill(id, ...children) {
  const target = find(id, HTMLElement);
  const wanted = /** @type {HTMLElement} */ (target.cloneNode(false));
  wanted.append(...children);
  if (!wanted.isEqualNode(target)) target.replaceChildren(...wanted.childNodes);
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
 * Clears a canvas, to be drawn on in the page's own pixels.
 * @param {HTMLCanvasElement} canvas
 * @returns {CanvasRenderingContext2D}
 */
export function blank(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  if (!pen) throw new Error("the browser cannot draw");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}
