// Marks events on a chart, and the stretches in which its metric was not finite.

import { element, show } from "./dom.js";
import { clock } from "./format.js";

/** Of the newest events. More would hide the curve. */
const MOST_MARKS = 200;
/** Marks of one style that are closer than this many pixels share a pin. Each style has its own row. */
const PIN_WIDTH = 14;
const MARKED = {
  "plugin-swapped": "swap",
  "shadow-ran": "swap",
  "scale-finished": "scale",
  "restart-finished": "scale",
};

export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

let marks = [];

/** `end` is the time of the curves' last point. */
export function setMarks(events, end) {
  const mark = ({ time, kind, trouble, text }) => ({
    time: Math.min(Date.parse(time) / 1000, end),
    style: trouble ? "failure" : MARKED[kind],
    text: `${clock(time)} ${text}`,
  });
  marks = events
    .filter((it) => it.trouble || it.kind in MARKED)
    .slice(-MOST_MARKS)
    .map(mark);
}

function pinsOf(chart) {
  const pins = [];
  for (const { time, style, text } of marks) {
    if (time < chart.scales.x.min || time > chart.scales.x.max) continue;
    const left = chart.valToPos(time, "x");
    const near = pins.findLast((it) => it.style === style && left - it.left < PIN_WIDTH);
    if (near) near.texts.push(text);
    else pins.push({ time, left, style, texts: [text] });
  }
  return pins;
}

export function drawMarks(chart) {
  const { ctx, bbox } = chart;
  const pins = pinsOf(chart);
  ctx.save();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3 * devicePixelRatio]);
  for (const { time, style } of pins) {
    const x = chart.valToPos(time, "x", true);
    ctx.strokeStyle = colour(style);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
  }
  ctx.restore();
  // The elements are kept, so that a tooltip stays open.
  const shown = [...chart.over.querySelectorAll(".pin")];
  for (const pin of shown.slice(pins.length)) pin.remove();
  pins.forEach(({ left, style, texts }, place) => {
    const pin = shown[place] ?? chart.over.appendChild(element("span", {}, "▼"));
    pin.className = `pin ${style}`;
    pin.title = texts.join("\n");
    pin.style.left = `${left}px`;
  });
}

/** Shades the time from each of the `broken` points to the next. */
export function drawBroken(chart, broken) {
  const { ctx, bbox, data } = chart;
  const x = (place) => chart.valToPos(data[0][Math.min(place, data[0].length - 1)], "x", true);
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.beginPath();
  for (const at of broken) ctx.rect(x(at) - 2, bbox.top, x(at + 1) - x(at) + 4, bbox.height);
  ctx.fillStyle = colour("failure");
  ctx.globalAlpha = 0.25;
  ctx.fill();
  ctx.restore();
}

/** A tap has no pointer to hover with, so it moves the cursor, and has `caption` tell of a pin. */
export function answerTaps(chart, caption) {
  chart.over.addEventListener("pointerdown", ({ target, clientX, clientY }) => {
    const { left, top } = chart.over.getBoundingClientRect();
    chart.setCursor({ left: clientX - left, top: Math.max(clientY - top, 0) });
    show(caption, target.matches(".pin") && target.title);
  });
}
