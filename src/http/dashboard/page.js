// The types of the JSON that the node sends, and the functions that write to the page. Text from the cluster is always
// inserted as a text node, and never as markup.

/**
 * @typedef {{ buckets: number[] }} Histogram
 * @typedef {"queue" | "disk" | "followers"} Stage
 * @typedef {"bytes_produced" | "bytes_consumed" | "replication_sent"} Flow
 * @typedef {Record<Stage, Histogram> & Record<Flow, number>} NodeMetrics
 * @typedef {{ id: number, address: string, state: string, broker: boolean, voter: string | null, draining: boolean,
 *   replicas: number, leaders: number, out_of_sync: number }} ClusterNode
 * @typedef {"leader" | "in-sync" | "joining" | "out" | "unknown"} Role
 * @typedef {{ node: number, role: Role, end: number | null }} Replica
 * @typedef {{ topic: string, index: number, highWatermark: number | null, condition: string,
 *   replicas: Replica[] }} Partition
 * @typedef {{ name: string, state: string | null, members: number | null, clients: string[], hasOffsets: boolean,
 *   lag: number | null, expired: number | null }} Group
 * @typedef {{ topic: string, index: number, committed: number | null, highWatermark: number | null,
 *   member: string | null, lag: number | null, expired: number | null }} GroupPartition
 * @typedef {{ id: string, client: string, host: string, partitions: number, lag: number | null }} Member
 * @typedef {{ partitions: GroupPartition[], partitionCount: number, members: Member[], memberCount: number }} GroupDetails
 * @typedef {{ id: string | null, state: string | null, producer: string, seconds: number,
 *   heldBack: { topic: string, index: number, records: number }[] }} Transaction
 * @typedef {{ lag: number | null, total: number | null }} Progress
 * @typedef {Progress & { seconds_left: number | null, topics: (Progress & { name: string })[],
 *   problems: string[] }} MirrorReport
 * @typedef {{ source: string[], isPaused: boolean, report: MirrorReport }} Mirror
 * @typedef {{ time: number, text: string, isAlarming: boolean, more: number }} EventLine
 * @typedef {{ total: number, offline: number, under_replicated: number, moving: number }} Counts
 * @typedef {{ cluster: string, me: number, time: number, controller: number | null, problems: string[],
 *   possibleLosses: number, counts: Counts, nodes: ClusterNode[], fullDisks: number[], featureLevel: number,
 *   releases: Record<string, { version: string } | null>, dashboards: Record<string, string>,
 *   readings: Record<string, NodeMetrics>, bounds: number[], page: number, pageLength: number, matching: number,
 *   partitions: Partition[], groupCount: number, silentCoordinators: number, groups: Group[],
 *   group: GroupDetails | null, transactions: Transaction[], mirror: Mirror | null,
 *   events: { lines: EventLine[], leftOut: number } }} Overview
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
 * Changes `target` until it equals `wanted`, and keeps as many of its nodes as possible.
 * @param {Node} target
 * @param {Node} wanted
 * @returns {void}
 */
function patch(target, wanted) {
  if (target instanceof HTMLElement && wanted instanceof HTMLElement) {
    for (const name of target.getAttributeNames()) if (!wanted.hasAttribute(name)) target.removeAttribute(name);
    for (const { name, value } of wanted.attributes) {
      // The page's security policy forbids setting the style as an attribute.
      if (name === "style") target.style.cssText = value;
      else target.setAttribute(name, value);
    }
    patchChildren(target, [...wanted.childNodes]);
  } else {
    target.nodeValue = wanted.nodeValue;
  }
}

/**
 * @param {HTMLElement} target
 * @param {Node[]} children
 * @returns {void}
 */
function patchChildren(target, children) {
  for (const extra of [...target.childNodes].slice(children.length)) extra.remove();
  for (const [at, wanted] of children.entries()) {
    const old = target.childNodes[at];
    if (!old) target.append(wanted);
    else if (old.nodeName !== wanted.nodeName) old.replaceWith(wanted);
    else if (!old.isEqualNode(wanted)) patch(old, wanted);
  }
}

/**
 * Sets an element's children. The nodes that are there are changed in place, so that a refresh keeps the keyboard focus,
 * the selected text and the scroll position. Listeners on the new children are therefore lost.
 * @param {string} id
 * @param {(string | Node)[]} children
 * @returns {void}
 */
export function fill(id, ...children) {
  patchChildren(find(id, HTMLElement), [...make("div", "", ...children).childNodes]);
}

/**
 * Shows a note in an element, and hides the element if there is no note.
 * @param {string} id
 * @param {string} text
 * @returns {void}
 */
export function showNote(id, text) {
  find(id, HTMLElement).hidden = !text;
  fill(id, text);
}

/**
 * A table cell with a partition's name. If the name does not fit, the topic is cut and the number stays.
 * @param {string} topic
 * @param {number} index
 * @returns {HTMLElement}
 */
export function partitionCell(topic, index) {
  const name = make("div", "name", make("span", "topic", topic), make("span", "", `-${index}`));
  return Object.assign(make("td", "", name), { title: `${topic}-${index}` });
}

/**
 * @param {number | null} number
 * @returns {HTMLElement}
 */
export function numberCell(number) {
  return number === null ? make("td", "number bad", "unknown") : make("td", "number", grouped(number));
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
