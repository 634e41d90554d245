// Asks for the job's state again and again, and has each part of the page show it.

import { get } from "./api.js";
import { showCharts } from "./charts.js";
import { showContainers, showLog } from "./containers.js";
import { byId, div, element, show, span } from "./dom.js";
import { showEvents } from "./events.js";
import { number } from "./format.js";
import { showPlugins } from "./plugins.js";
import { showShards } from "./shards.js";

const PAUSE_MS = 1000;
/** While shards move. */
const SHORT_PAUSE_MS = 200;
/** In the header. The chart offers all. */
const MOST_METRICS = 5;

function showHeader(status, rate) {
  const { name, state, activity, step, metrics, supervised, groups } = status;
  document.title = `${name} · Sateen`;
  show(byId("name"), name);
  const isBusy = activity && !["ready", "starting"].includes(activity);
  show(
    byId("state"),
    span(`badge ${state}`, state),
    isBusy && span("badge busy", activity.replace("-", " ")),
  );
  const figures = [
    ...(groups.servers ? [["step", number(step)]] : []),
    ...(groups.servers && supervised && Number.isFinite(rate) ? [["steps a second", rate]] : []),
    ...Object.entries(metrics)
      .slice(0, MOST_METRICS)
      .map(([key, value]) => [key, number(value)]),
  ];
  show(
    byId("figures"),
    figures.map(([key, value]) => div("", element("dt", {}, key), element("dd", {}, value))),
  );
  show(byId("problem"), status.reason);
  for (const fields of document.querySelectorAll("fieldset")) fields.disabled = !supervised;
}

async function refresh() {
  const [status, events] = await Promise.all([get("api/status"), showEvents()]);
  document.querySelector("main").hidden = false;
  showContainers(status);
  showShards(status);
  const [rate] = await Promise.all([
    showCharts(status, events),
    showPlugins(status, events),
    showLog(),
  ]);
  showHeader(status, rate);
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
  if (!document.hidden) await refresh().catch((error) => show(byId("problem"), error.message));
  await pause();
}
