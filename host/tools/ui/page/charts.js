// The curves of a metric and of throughput, with events marked on them.

import { get } from "./api.js";
import { byId, element, offer } from "./dom.js";
import { clock, number } from "./format.js";

const HEIGHT = 200;
/** Of the newest events. More would hide the curve. */
const MOST_MARKS = 200;
const MARKED = {
  "plugin-swapped": "swap",
  "scale-finished": "scale",
  "restart-finished": "scale",
};

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const tick = (value) =>
  value && Math.abs(value) < 1e-3 ? value.toExponential(1) : short.format(value);

let marks = [];

function drawMarks(chart) {
  const { ctx, bbox, scales } = chart;
  const shown = marks.filter(({ time }) => time >= scales.x.min && time <= scales.x.max);
  ctx.save();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3 * devicePixelRatio]);
  for (const { time, style } of shown) {
    const x = chart.valToPos(time, "x", true);
    ctx.strokeStyle = colour(style);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
  }
  ctx.restore();
  // One pin for each mark, which is kept so that its tooltip stays open.
  const pins = [...chart.over.querySelectorAll(".pin")];
  for (const pin of pins.slice(shown.length)) pin.remove();
  shown.forEach(({ time, style, text }, place) => {
    const pin = pins[place] ?? chart.over.appendChild(element("span", {}, "▼"));
    pin.className = `pin ${style}`;
    pin.title = `${clock(time * 1000)} ${text}`;
    pin.style.left = `${chart.valToPos(time, "x")}px`;
  });
}

function makeChart(place, label, range) {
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
    padding: [18, 28, 0, 0],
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
        value: orDash(number),
        stroke: () => colour("accent"),
        width: 2,
        spanGaps: true,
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
    hooks: { draw: [drawMarks] },
  };
  const chart = new uPlot(options, [[], [], []], place);
  new ResizeObserver(() => chart.setSize({ width: place.clientWidth, height: HEIGHT })).observe(
    place,
  );
  return chart;
}

/** A metric that was reported once has no line. */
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
export async function showCharts(status, events) {
  const names = Object.keys(status.metrics).sort((a, b) => (b === "loss") - (a === "loss"));
  offer(byId("metric"), names);
  byId("metric").hidden = names.length === 0;
  const { time, step, value } = await get("page/curves", { metric: byId("metric").value });
  // A job that goes back to a checkpoint has no rate for that moment.
  const rate = (at) =>
    step[at] >= step[at - 1] ? (step[at] - step[at - 1]) / (time[at] - time[at - 1]) : null;
  const rates = time.map((_, at) => rate(at)).map((it) => it && Number(it.toPrecision(3)));
  const mark = ({ time: at, kind, trouble, text }) => ({
    time: Math.min(Date.parse(at) / 1000, time.at(-1)),
    style: trouble ? "failure" : MARKED[kind],
    text,
  });
  marks = events
    .filter((it) => it.trouble || it.kind in MARKED)
    .slice(-MOST_MARKS)
    .map(mark);
  plot(metricChart, [time, value, step]);
  plot(rateChart, [time, rates, step]);
  return rates.at(-1);
}
