// Asks for the job's state again and again, and has each part of the page show it.

import { get } from "./api.js";
import { showCharts } from "./charts.js";
import { showContainers, showLog } from "./containers.js";
import { byId, div, element, show, span } from "./dom.js";
import { showEvents } from "./events.js";
import { showFigures } from "./figures.js";
import { number } from "./format.js";
import { showPlugins } from "./plugins.js";
import { showShards } from "./shards.js";

const PAUSE_MS = 1000;
/** While shards move. */
const SHORT_PAUSE_MS = 200;
/** In the header. The chart offers all. */
const MOST_METRICS = 5;

/** The loss comes first, and then what is not finite. */
function metricNames({ metrics }) {
  const weight = (name) => 2 * (name === "loss") + (metrics[name] === null);
  return Object.keys(metrics).sort((a, b) => weight(b) - weight(a));
}

function allowCommands(isAllowed) {
  for (const fields of document.querySelectorAll("fieldset")) fields.disabled = !isAllowed;
}

/** What the page still shows is old, and must not look live. */
function showSilence(error) {
  show(byId("problem"), error.message);
  show(byId("state"), span("badge faint", "unknown"));
  document.body.classList.add("stale");
  allowCommands(false);
}

function showHeader(status, rate) {
  const { name, state, activity, step, metrics, supervised, groups } = status;
  document.title = `${name} · Sateen`;
  show(byId("name"), name);
  const isBusy = activity && !["ready", "starting", "stopping"].includes(activity);
  show(
    byId("state"),
    activity === "stopping" ? span("badge busy", activity) : span(`badge ${state}`, state),
    isBusy && span("badge busy", activity.replace("-", " ")),
  );
  const figures = [
    ...(groups.servers ? [["step", number(step)]] : []),
    ...(groups.servers && supervised && Number.isFinite(rate) ? [["steps a second", rate]] : []),
    ...metricNames(status)
      .slice(0, MOST_METRICS)
      .map((key) => [key, number(metrics[key]), metrics[key] === null ? "failed" : ""]),
  ];
  show(
    byId("figures"),
    figures.map(([key, value, style = ""]) =>
      div(style, element("dt", {}, key), element("dd", {}, value)),
    ),
  );
  show(byId("problem"), status.reason);
  document.body.classList.remove("stale");
  allowCommands(supervised && activity !== "stopping");
}

async function refresh() {
  const [status, events] = await Promise.all([get("api/status"), showEvents()]);
  let problem = null;
  document.querySelector("main").hidden = false;
  showFigures(status);
  showContainers(status);
  showShards(status);
  const [rate] = await Promise.all([
    showCharts(metricNames(status), events),
    showPlugins(status, events),
    showLog(),
  ]).catch((error) => {
    problem = error.message;
    return [];
  });
  showHeader({ ...status, reason: status.reason ?? problem }, rate);
}

/** A form's command, or a click, is worth a look at once. */
function pause() {
  const isBusy = document.querySelector("output.busy, #moves .busy:not(:empty)");
  const over = new AbortController();
  return new Promise((resolve) => {
    setTimeout(resolve, isBusy ? SHORT_PAUSE_MS : PAUSE_MS);
    for (const kind of ["click", "change", "visibilitychange"]) {
      document.addEventListener(kind, resolve, { signal: over.signal });
    }
  }).finally(() => over.abort());
}

for (;;) {
  if (!document.hidden) await refresh().catch(showSilence);
  await pause();
}
