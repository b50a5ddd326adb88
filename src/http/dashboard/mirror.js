// The mirror's progress. It is hidden while the cluster has no mirror.

import { fill, find, grouped, make, numberCell } from "./page.js";

/**
 * @param {import("./page.js").Progress} progress
 * @returns {(HTMLElement | string)[]} a bar and a percentage
 */
function copied({ lag, total }) {
  if (lag === null || total === null) return [make("span", "bad", "unknown")];
  const percent = Math.floor(100 - (100 * lag) / Math.max(total, lag, 1));
  return [Object.assign(make("progress", ""), { max: 100, value: percent }), ` ${percent}%`];
}

/**
 * @param {import("./page.js").MirrorReport} report
 * @returns {string}
 */
function describeLag({ lag, seconds_left: seconds }) {
  if (lag === null) return "";
  if (lag === 0) return ", level with the source";
  const time = seconds !== null && seconds > 120 ? `${grouped(Math.ceil(seconds / 60))} min` : `${seconds} s`;
  return `, a lag of ${grouped(lag)} offsets, and ${seconds === null ? "an unknown time" : time} to go`;
}

/**
 * @param {import("./page.js").Overview} overview
 * @returns {void}
 */
export function showMirror({ mirror }) {
  find("mirror-panel", HTMLElement).hidden = mirror === null;
  if (mirror === null) return;
  const { source, isPaused, report } = mirror;
  const rows = report.topics.map((topic) =>
    make("tr", "", make("td", "", topic.name), make("td", "", ...copied(topic)), numberCell(topic.lag)),
  );
  fill("mirror-source", `of ${source.join(", ")}${isPaused ? ", paused" : ""}`);
  fill("mirror-summary", "Copied: ", ...copied(report), describeLag(report));
  fill("mirror-problems", ...report.problems.map((problem) => make("li", "", problem)));
  fill("mirror-topics", ...rows);
}
