// The table of groups, and the partitions and members of the group that is selected.

import { fill, find, grouped, make, numberCell, partitionCell, showNote } from "./page.js";

/** @import { Group, GroupDetails, Overview } from "./page.js" */

/**
 * @param {string} text
 * @param {string} classes
 * @returns {HTMLElement}
 */
function textCell(text, classes = "") {
  return Object.assign(make("td", classes, text), { title: text });
}

/**
 * @param {boolean} hasOffset
 * @param {(number | null)[]} numbers
 * @returns {HTMLElement[]}
 */
function offsetCells(hasOffset, ...numbers) {
  return numbers.map((number) => (hasOffset ? numberCell(number) : make("td", "number", "-")));
}

/**
 * @param {Group} group
 * @param {string | null} selected
 * @returns {HTMLElement}
 */
function groupRow({ name, state, members, clients, hasOffsets, lag, expired }, selected) {
  const button = Object.assign(make("button", "link", name), { title: name, ariaExpanded: String(name === selected) });
  button.dataset.group = name;
  const stateCell =
    state === null ? textCell("unknown", "bad") : textCell(members ? `${state}, ${grouped(members)}` : state);
  const clientsCell = textCell(clients.join(", "), "roomy");
  return make("tr", "", make("td", "", button), stateCell, clientsCell, ...offsetCells(hasOffsets, lag, expired));
}

/**
 * @param {[string, string][]} headings each with its classes
 * @param {HTMLElement[]} rows
 * @param {string} note
 * @returns {HTMLElement}
 */
function table(headings, rows, note) {
  const head = make("thead", "", make("tr", "", ...headings.map(([text, classes]) => make("th", classes, text))));
  const list = make("div", "list", make("table", "", head, make("tbody", "", ...rows)), make("p", "faint", note));
  return Object.assign(list, { tabIndex: 0 });
}

/**
 * @param {GroupDetails} details
 * @returns {HTMLElement[]}
 */
function detailTables({ partitions, partitionCount, members, memberCount }) {
  const numberOf = new Map(members.map(({ id }, at) => [id, at + 1]));
  const partitionRows = partitions.map(({ topic, index, committed, highWatermark, member, lag, expired }) => {
    const offsets = [...offsetCells(committed !== null, committed), numberCell(highWatermark)];
    for (const cell of offsets) cell.classList.add("roomy");
    const reader = member === null ? "-" : `#${numberOf.get(member)}`;
    const behind = offsetCells(committed !== null, lag, expired);
    return make("tr", "", partitionCell(topic, index), ...offsets, ...behind, textCell(reader, "number"));
  });
  const memberRows = members.map(({ id, client, host, partitions, lag }, at) => {
    const names = [textCell(`#${at + 1} ${id}`), textCell(client), textCell(host, "roomy")];
    return make("tr", "", ...names, numberCell(partitions), numberCell(lag));
  });
  /** @type {(shown: unknown[], count: number) => string} */
  const rest = (shown, count) =>
    count > shown.length ? `${grouped(count - shown.length)} more are shown by \`abreast groups describe\`.` : "";
  /** @type {(classes: string, ...texts: string[]) => [string, string][]} */
  const headings = (classes, ...texts) => texts.map((text) => [text, classes]);
  return [
    table(
      [
        ...headings("", "Partition"),
        ...headings("number roomy", "Committed", "HW"),
        ...headings("number", "Lag", "Expired", "Member"),
      ],
      partitionRows,
      rest(partitions, partitionCount),
    ),
    table(
      [...headings("", "Member", "Client"), ...headings("roomy", "Host"), ...headings("number", "Partitions", "Lag")],
      memberRows,
      memberCount ? rest(members, memberCount) : "The group has no members now.",
    ),
  ];
}

/**
 * @param {Overview} overview
 * @param {string | null} selected
 * @returns {void}
 */
export function showGroups({ groups, groupCount, silentCoordinators, group }, selected) {
  const capped = `the ${groups.length} furthest behind, of ${grouped(groupCount)}`;
  const hint = groups.length ? "select one to see its partitions and members" : silentCoordinators ? "" : "none yet";
  fill("group-count", groupCount > groups.length ? capped : hint);
  const silent = `No answer from ${grouped(silentCoordinators)} of the coordinators, so groups may be missing here.`;
  showNote("silent-coordinators", silentCoordinators ? silent : "");

  // The order of the rows follows the lag, and the focus has to follow its group.
  const focused = document.activeElement instanceof HTMLElement ? document.activeElement.dataset.group : undefined;
  fill("groups", ...groups.map((each) => groupRow(each, selected)));
  const buttons = [...find("groups", HTMLElement).querySelectorAll("button")];
  buttons.find((button) => button.dataset.group === focused)?.focus({ preventScroll: true });

  find("group", HTMLElement).hidden = selected === null;
  fill("group-name", `Group ${selected}`);
  const missing = silentCoordinators ? "Unknown, because its coordinator may not answer." : "There is no such group.";
  fill("group-details", ...(group ? detailTables(group) : [make("p", "bad", missing)]));
}
