// The curves of a metric and of throughput, with events marked on them.

import { get } from "./api.js";
import { byId, div, offer, show } from "./dom.js";
import { clock, number } from "./format.js";
import { answerTaps, colour, drawBroken, drawMarks, setMarks } from "./marks.js";

const HEIGHT = 220;

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const tick = (value) =>
  value && Math.abs(value) < 1e-3 ? value.toExponential(1) : short.format(value);

/** The places of the points at which the chosen metric was not finite. */
let broken = new Set();

function makeChart(place, label, range) {
  const isBroken = (at) => !range && broken.has(at);
  const line = { stroke: () => colour("rule"), width: 1 };
  const axis = { stroke: () => colour("faint"), grid: line, ticks: line };
  const orDash = (format) => (_, value) => (value === null ? "-" : format(value));
  const isLong = ({ scales }) => scales.x.max - scales.x.min > 86_400;
  const day = (time) =>
    new Date(time).toLocaleString("en-GB", {
      weekday: "short",
      hour: "2-digit",
      minute: "2-digit",
    });
  const times = (chart, all) => all.map((time) => (isLong(chart) ? day : clock)(time * 1000));
  const options = {
    width: 1,
    height: HEIGHT,
    padding: [38, 28, 0, 0],
    scales: { y: range ? { range } : {} },
    cursor: { sync: { key: "job" } },
    axes: [
      { ...axis, size: 30, space: 80, values: times },
      { ...axis, size: 56, values: (_, all) => all.map(tick) },
    ],
    series: [
      { label: "time", value: orDash((time) => clock(time * 1000)) },
      {
        label,
        value: (chart, value, _, at) =>
          isBroken(at) ? number(null) : orDash(number)(chart, value),
        // A metric holds its value until the next report.
        paths: range ? undefined : uPlot.paths.stepped({ align: 1 }),
        stroke: () => colour("accent"),
        width: 2,
        points: { filter: lonePoint },
      },
      {
        label: "step",
        value: orDash(number),
        scale: "step",
        paths: () => null,
        points: { show: false },
      },
    ],
    hooks: { draw: [(chart) => drawBroken(chart, range ? [] : broken), drawMarks] },
  };
  const chart = new uPlot(options, [[], [], []], place);
  answerTaps(chart, place.appendChild(div("caption")));
  new ResizeObserver(() => chart.setSize({ width: place.clientWidth, height: HEIGHT })).observe(
    place,
  );
  return chart;
}

/** A metric that was first reported just now has no line. */
function lonePoint(chart, series) {
  const places = chart.data[series].flatMap((value, place) => (value === null ? [] : [place]));
  return places.length === 1 ? places : null;
}

/** A chart that was zoomed into stays so, until a double click. */
function plot(chart, data) {
  const [times] = chart.data;
  const { min, max } = chart.scales.x;
  const isZoomed = times.length > 1 && (min > times[0] || max < times.at(-1)) && data[0][0] <= min;
  chart.setData(data, !isZoomed);
  chart.redraw(isZoomed);
}

const metricChart = makeChart(byId("metric-chart"), "value");
const rateChart = makeChart(byId("rate-chart"), "steps a second", (_, __, most) => [
  0,
  most * 1.1 || 1,
]);

/** Returns the latest steps a second. */
export async function showCharts(names, events) {
  offer(byId("metric"), names);
  byId("metric").hidden = names.length === 0;
  const curves = await get("page/curves", { metric: byId("metric").value });
  const { time, step, value, rate } = curves;
  const rates = rate.map((it) => it && Number(it.toPrecision(3)));
  broken = new Set(curves.broken);
  const last = time[curves.broken.at(-1)];
  show(byId("broken"), last && `not finite where it is shaded, last at ${clock(last * 1000)}`);
  setMarks(events, time.at(-1));
  plot(metricChart, [time, value, step]);
  plot(rateChart, [time, rates, step]);
  return rates.at(-1);
}
