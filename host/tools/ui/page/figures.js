// Where the time and the memory go: the bottleneck, the trainers, the tables and the followers.

import { byId, div, element, show, span } from "./dom.js";
import { bytes, duration, number, percent } from "./format.js";

/** Of the largest tables. The status and the metrics have all. */
const MOST_TABLES = 100;
const PARTS = {
  compute: "compute",
  pulls: "pulls",
  pushes: "pushes",
  others: "waiting for other trainers",
};
const COLUMNS = ["Table", "Rows", "Size", "Growth", "Admitted", "Evicted", "Missing", "Optimizer"];

function trainer([name, time]) {
  const part = ([key, words]) => {
    const share = percent(time[key]);
    const attributes = { class: key, title: `${share} ${words}`, "data-share": time[key] };
    return element("i", attributes, time[key] >= 0.12 && share);
  };
  const speed = span("faint", `${Number(time.steps_per_second.toPrecision(3))} steps/s`);
  return div("trainer", span("", name), div("bar", Object.entries(PARTS).map(part)), speed);
}

function showTrainers({ groups, followers }) {
  const trainers = Object.entries(groups).flatMap(([group, { instances }]) =>
    instances.filter((it) => it.time).map((it) => [`${group}/${it.id}`, it.time]),
  );
  const key = ([style, words]) => span("cells faint", element("i", { class: style }), words);
  const follower = ([name, { step, age_seconds: age }]) =>
    div("follower", `${name} follows at step ${number(step)}, and is ${duration(age)} old`);
  show(
    byId("trainers"),
    trainers.length > 0
      ? [trainers.map(trainer), div("legend", Object.entries(PARTS).map(key))]
      : span("faint", "No trainer is at work."),
    Object.entries(followers).map(follower),
  );
  // The page's policy allows no `style` attribute.
  for (const part of byId("trainers").querySelectorAll(".bar i")) {
    part.style.flexGrow = part.dataset.share;
  }
}

function showTables({ parameters, optimizers, activity }) {
  const tables = Object.entries(parameters).sort((a, b) => b[1].bytes - a[1].bytes);
  const growth = (rate) => `${rate < 0 ? "-" : "+"}${bytes(Math.abs(rate))}/s`;
  const cells = ([name, it]) => [
    name,
    number(it.rows),
    bytes(it.bytes),
    activity && it.bytes_per_second ? growth(it.bytes_per_second) : "-",
    number(it.admitted),
    number(it.evicted),
    it.missing === null ? "-" : percent(it.missing),
    `${it.optimizer} (${optimizers[it.optimizer]?.plugin})`,
  ];
  const row = (tag, texts) =>
    element(
      "tr",
      {},
      texts.map((it) => element(tag, {}, it)),
    );
  const rows = tables.slice(0, MOST_TABLES).map((it) => row("td", cells(it)));
  const more = tables.length - rows.length;
  show(
    byId("tables"),
    rows.length > 0
      ? element("table", {}, row("th", COLUMNS), rows)
      : span("faint", "There is no table."),
    more > 0 && div("faint", `and ${number(more)} smaller tables`),
  );
}

export function showFigures(status) {
  for (const section of document.querySelectorAll(".training")) {
    section.hidden = !status.groups.servers;
  }
  show(byId("bottleneck"), status.bottleneck?.text);
  showTrainers(status);
  showTables(status);
}
